"""The launchers that see a job through to its end: on this machine, on Slurm and on Ray."""
