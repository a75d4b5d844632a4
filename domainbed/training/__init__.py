"""One training loop for every algorithm. Its public entry is `domainbed.train`."""
