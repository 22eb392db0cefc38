"""Off-policy evaluation: estimates what each policy would have earned on a log."""

from adbandit.offline.replay.runner import replay

__all__ = ["replay"]
