"""Planning sweeps, launching their jobs and reporting on them. Only worker processes import torch."""
