"""Models and validation. This package does no I/O."""
