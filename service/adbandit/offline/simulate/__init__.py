"""Compare policies on known CTRs, with the policy code that the service runs."""

from adbandit.offline.simulate.runner import simulate

__all__ = ["simulate"]
