"""Delayed clicks: an impression becomes exposure as its click has time to arrive."""

import numpy as np

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.policies.auto.gamma import EPSILON

MEAN_TO_GEOMETRIC_MEAN = np.exp(np.euler_gamma)  # of an exponential distribution
MAX_CENSORING_CORRECTION = 4
CLOCK_RESOLUTION_S = 1e-3
RELEASE_TIMEOUT_DELAYS = 3  # mean delays without a click, after which no batch is expected


def estimate_mean_delay(log_delay: FloatArray, clicks: FloatArray) -> FloatArray:
    """The mean observed click delay in seconds, from the geometric mean, which resists outliers."""
    delay_s: FloatArray = MEAN_TO_GEOMETRIC_MEAN * np.expm1(log_delay / np.maximum(clicks, 1))
    return delay_s


def correct_delay(
    observed_delay_s: FloatArray, silence_s: FloatArray, traffic_age_s: FloatArray
) -> FloatArray:
    """The mean delay of the clicks that are still pending.

    Clicks reported in a batch spent the preceding `silence_s` waiting for it, so that is deducted.
    Delays longer than `traffic_age_s` cannot have been observed, so an early estimate is raised.
    """
    delay_s = np.maximum(observed_delay_s - silence_s, 0)
    observed_fraction = 1 - MEAN_TO_GEOMETRIC_MEAN * delay_s / (traffic_age_s + EPSILON)
    return delay_s / np.maximum(observed_fraction, 1 / MAX_CENSORING_CORRECTION)


def release_impressions(
    pending: FloatArray,
    new_impressions: FloatArray,
    elapsed_s: FloatArray,
    held_s: FloatArray,
    delay_s: FloatArray,
    is_due: BoolArray,
) -> FloatArray:
    """Add `new_impressions` to `pending` in place, then remove and return those that matured.

    `new_impressions` arrived evenly over `elapsed_s`, and `pending` has waited for `held_s`.
    Clicks may be reported in batches, so nothing is released unless `is_due`.
    """
    decay_rate = is_due / (delay_s + EPSILON)
    new_decay = (elapsed_s + CLOCK_RESOLUTION_S) * decay_rate + EPSILON
    total = pending + new_impressions
    pending *= np.exp(-np.minimum((held_s + CLOCK_RESOLUTION_S) * decay_rate, 50))
    pending -= new_impressions * (np.expm1(-new_decay) / new_decay)
    return np.maximum(total - pending, 0)
