"""Warm workers: one server imports torch, and forks a fresh process for each job."""
