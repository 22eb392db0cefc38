"""Benchmarks of the service and its baselines: see `python -m loadtest.bench --help`."""
