"""HTTP handlers, one module for each group of paths."""
