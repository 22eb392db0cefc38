"""Estimates with 95% confidence intervals."""

from math import hypot, sqrt
from statistics import NormalDist
from typing import NamedTuple

Z_SCORE = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def compute_wilson_interval(
    mean: float, sample_size: float, step: float, scale: float = 1.0
) -> Estimate:
    """Wilson's interval for the mean of outcomes that are 0 or `scale`.

    `step` is the change in `mean` from one click, for the continuity correction.
    """

    def compute_bound(rate: float, z: float) -> float:
        spread = z * sqrt(rate * (1 - rate) / sample_size + z**2 / (4 * sample_size**2))
        return (rate + z**2 / (2 * sample_size) + spread) / (1 + z**2 / sample_size)

    scale = max(scale, mean)
    low_rate, high_rate = (mean - step / 2) / scale, (mean + step / 2) / scale
    low = compute_bound(low_rate, -Z_SCORE) if low_rate > 0 else 0.0
    high = compute_bound(high_rate, Z_SCORE) if high_rate < 1 else 1.0
    return Estimate(float(mean), float(scale * low), float(scale * high))


def compare_estimates(estimate: Estimate, baseline: Estimate) -> bool | None:
    """Newcombe's test: True if `estimate` is higher, False if lower, None if not significant.

    It assumes independence, which is conservative when the two share rows.
    """
    difference = estimate.mean - baseline.mean
    if difference > hypot(estimate.mean - estimate.low, baseline.high - baseline.mean):
        return True
    if -difference > hypot(estimate.high - estimate.mean, baseline.mean - baseline.low):
        return False
    return None
