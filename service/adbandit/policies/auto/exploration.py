"""From a posterior to probabilities: a softened upper confidence bound.

Bounds are computed for the cube root of value × rate, which is nearly normal under a Gamma
posterior (Wilson and Hilferty 1931).
"""

import numpy as np

from adbandit.domain.array_types import BoolArray, FloatArray

Z_GROWTH = 0.8  # z² = Z_GROWTH × ln(1 + horizon / (HORIZON_SCALE × shape²))
HORIZON_SCALE = 0.6
MIN_HORIZON = 10  # clicks
HORIZON_AD_COUNT = 30  # so many ads halve the horizon
SHARPNESS = 2.9
MIN_DISPERSION = 0.05
TOTAL_WEIGHT_FLOOR = 2e-5  # split evenly, so that every eligible ad has a probability above 0


def compute_horizon(age: FloatArray, ad_count: int) -> FloatArray:
    """The clicks for which knowledge of an ad is expected to pay off.

    An ad is expected to run for as long again, and matters less the more alternatives there are.
    """
    return age / (1 + ad_count / HORIZON_AD_COUNT)


def compute_index(
    rate: FloatArray, shape: FloatArray, value: FloatArray, horizon: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Each ad's upper bound, the inverse of its standard deviation, and the bound's z-score.

    `shape` is 1 / the variance of the log rate.
    """
    root = np.cbrt(rate * value)
    # Bernoulli variance is 1 − rate times Poisson variance. The upper tail is the one that matters,
    # so that rate is taken one standard deviation above the mean.
    root_shape = np.sqrt(shape)
    dispersion = np.maximum(1 - rate - rate / root_shape, MIN_DISPERSION)
    inverse_deviation = 3 * root_shape / (np.sqrt(dispersion) * root)
    z_score = np.sqrt(Z_GROWTH * np.log1p((horizon + MIN_HORIZON) / HORIZON_SCALE / shape**2))
    return root + z_score / inverse_deviation, inverse_deviation, z_score


def compute_weights(
    index_gap: FloatArray, inverse_deviation: FloatArray, z_score: FloatArray
) -> FloatArray:
    """Each ad's weight, given how far its index is below the highest eligible one.

    It is the posterior density at the highest index over that at the ad's own, to the power
    `SHARPNESS`.
    """
    distance = np.maximum(index_gap, 0) * inverse_deviation
    log_weights: FloatArray = -SHARPNESS / 2 * distance * (distance + 2 * z_score)
    return np.exp(np.maximum(log_weights, -50))


def normalize_weights(weights: FloatArray, eligible: BoolArray) -> FloatArray:
    probabilities: FloatArray = weights + TOTAL_WEIGHT_FLOOR / weights.shape[-1]
    probabilities *= eligible
    probabilities /= np.add.reduce(probabilities, axis=-1, keepdims=True)
    return probabilities
