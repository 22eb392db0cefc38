"""Fault injection under load, audited against what the service acknowledged to its clients."""
