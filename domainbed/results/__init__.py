"""Reading sweeps: tables, data frames and the report. Nothing here imports torch."""
