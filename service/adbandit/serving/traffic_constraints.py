"""Adjusts a policy's probabilities for the holdout and the ads' minimum shares."""

import numpy as np

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.policies import build_uniform_distribution


def apply_traffic_constraints(
    probabilities: FloatArray, eligible: BoolArray, holdout: float, min_shares: FloatArray | None
) -> FloatArray:
    """Spread the share `holdout` evenly, and give each eligible ad at least its minimum share."""
    held_out = holdout * build_uniform_distribution(eligible)
    if min_shares is None:
        return held_out + (1 - holdout) * probabilities
    floors = np.maximum(min_shares * eligible - held_out, 0)
    return held_out + apply_minimum_shares(probabilities, floors, 1 - holdout)


def apply_minimum_shares(weights: FloatArray, floors: FloatArray, total: float) -> FloatArray:
    """Divide `total` in proportion to `weights`, but raise any share below its floor to it."""
    is_raised = np.zeros(weights.shape, dtype=bool)
    while True:
        free_weight = (weights * ~is_raised).sum(axis=-1, keepdims=True)
        remainder = np.maximum(total - (floors * is_raised).sum(axis=-1, keepdims=True), 0)
        scale = remainder / np.where(free_weight > 0, free_weight, np.inf)
        shares = np.where(is_raised, floors, weights * scale)
        is_below_floor = shares < floors
        if not is_below_floor.any():
            return shares
        is_raised |= is_below_floor
