"""The level that all ads share: a bank of filters, each assuming a different volatility."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto.gamma import EPSILON, compute_log_likelihood, update_weights

VOLATILITIES = np.array([0, 3e-6, 3e-5, 3e-4, 3e-3, 3e-2])  # variance of log level per click
LEVEL_FILTER_COUNT = len(VOLATILITIES)
SWITCH_RATE = 0.5  # expected changes of volatility per unit of log time


def update_level(
    filters: FloatArray, reward: FloatArray, expected_reward: FloatArray, log_time_step: FloatArray
) -> FloatArray:
    """Update `filters` in place, and return the factor by which the level has moved.

    `filters` has 3 × `LEVEL_FILTER_COUNT` rows, initially 0: each filter's weight, its level
    relative to the weighted mean minus 1, and the variance of its log level.
    """
    weights, offsets, variances = filters.reshape(3, -1, *filters.shape[1:], copy=False)

    # Interacting multiple models: weight that switches to a filter brings the mean state along.
    inflow = -np.expm1(-SWITCH_RATE * log_time_step) / LEVEL_FILTER_COUNT + EPSILON
    mean_variance = np.add.reduce(weights * variances)
    weights *= np.maximum(1 - LEVEL_FILTER_COUNT * inflow, 0)
    weights += inflow
    mixing = inflow / weights
    variances += mixing * (mean_variance - variances)
    variances += np.multiply.outer(VOLATILITIES, (reward + expected_reward) / 2) + EPSILON
    levels, shapes = 1 + offsets * (1 - mixing), 1 / variances

    update_weights(weights, compute_log_likelihood(reward, expected_reward, levels, shapes))
    levels *= (shapes + reward) / (shapes + expected_reward * levels)
    factor: FloatArray = np.add.reduce(weights * levels)
    np.subtract(levels / factor, 1, out=offsets)
    np.divide(1, shapes + reward, out=variances)
    return factor


def compute_level_stability(filters: FloatArray, shape: FloatArray) -> FloatArray:
    """The fraction of a residual in total reward that is due to ad effects, not to the level.

    `shape` is 1 / the variance of the log of total reward that is due to ad effects.
    """
    weights, variances = filters[:LEVEL_FILTER_COUNT], filters[-LEVEL_FILTER_COUNT:]
    stability: FloatArray = np.add.reduce(weights / (1 + variances * shape))
    return stability
