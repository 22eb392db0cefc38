"""Fixtures that run real Redis servers and worker processes."""
