"""The run folder, the only link between training and reading."""
