"""Users' files to examples. `prepare` and `predict` both read through `reading.read_examples`."""
