"""One module per command, each with `main(argv)`, which returns the exit status."""
