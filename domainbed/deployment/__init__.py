"""Exporting a chosen model, and applying it to new data. Its public entry is `domainbed.load`."""
