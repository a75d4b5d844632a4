"""DomainBed's import paths, for the code that labs already have."""
