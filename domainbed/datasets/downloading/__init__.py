"""Getting the benchmarks: fetch, verify, unpack, check and install, leaving nothing half done."""
