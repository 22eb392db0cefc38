"""Reads and writes logs and tables through DuckDB."""
