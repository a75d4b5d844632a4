"""Speed measurements. `python -m benchmarks --help` runs those against DomainBed."""
