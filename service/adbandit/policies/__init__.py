"""Bandit policies: NumPy functions from counts to probabilities, with no I/O and no clock."""

from adbandit.policies.base import (
    Counts,
    Exploration,
    Memory,
    Policy,
    build_argmax_distribution,
    build_uniform_distribution,
    sample_ads,
)
from adbandit.policies.index import IndexPolicy
from adbandit.policies.registry import load_policy_file, make_policy

__all__ = [
    "Counts",
    "Exploration",
    "IndexPolicy",
    "Memory",
    "Policy",
    "build_argmax_distribution",
    "build_uniform_distribution",
    "load_policy_file",
    "make_policy",
    "sample_ads",
]
