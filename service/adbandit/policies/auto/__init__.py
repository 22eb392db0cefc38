"""The default policy: one Poisson model of level, ad and segment effects, with learned drift."""

from adbandit.policies.auto.policy import Auto

__all__ = ["Auto"]
