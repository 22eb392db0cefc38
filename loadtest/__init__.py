"""Load testing (`python -m loadtest`) and benchmarks (`python -m loadtest.bench`)."""
