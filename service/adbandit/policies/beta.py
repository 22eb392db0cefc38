"""Vectorized Beta distributions: sampling, and each one's probability of being the maximum."""

from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from adbandit.domain.array_types import BoolArray, FloatArray

type Float32Array = NDArray[np.float32]

_BOX_MULLER_PHASES = np.array([[0], [np.pi / 2]], np.float32)  # sine and cosine give two normals
_MIN_JOINT_CDF = np.float32(1e-15)  # keeps the normalizing sum above 0


def sample_beta(a: FloatArray, b: FloatArray, rng: Generator) -> FloatArray:
    """Equivalent to `rng.beta` for a, b ≥ 1, and twice as fast, which `simulate` depends on.

    This is Marsaglia and Tsang's gamma sampler on whole arrays. NumPy redraws the rejections.
    """
    shape = np.array((a, b), np.float32).reshape(2, -1)
    uniform = 1 - rng.random((4, a.size), np.float32)
    normal = np.sqrt(-2 * np.log(uniform[0])) * np.sin(2 * np.pi * uniform[1] + _BOX_MULLER_PHASES)
    d = shape - 1 / 3
    root = np.maximum(1 + normal / np.sqrt(9 * d), 1e-9)
    cube = root * root * root
    gamma = d * cube
    log_acceptance = normal * normal / 2 + d * (1 - cube + np.log(cube))
    # Above d = 1000, a rejection would only reflect float32 rounding.
    rejected = np.flatnonzero((np.log(uniform[2:]) >= log_acceptance) & (d < 1e3))
    gamma.flat[rejected] = rng.standard_gamma(shape.flat[rejected])
    samples: FloatArray = (gamma[0] / (gamma[0] + gamma[1])).astype(float).reshape(a.shape)
    return samples


def compute_probability_of_best(
    a: FloatArray, b: FloatArray, value: FloatArray, eligible: BoolArray
) -> FloatArray:
    """Return P(value × Beta(a, b) is the maximum): ∫ its density × the other ads' CDFs."""
    if eligible.ndim > a.ndim:
        weights = _integrate_for_each_row(a, b, value, eligible)
    else:
        hazard, cdf = _tabulate(a, b, value, eligible)
        joint_cdf = cdf.prod(axis=-1)[..., None, :] + _MIN_JOINT_CDF
        weights = (joint_cdf @ hazard)[..., 0, :].astype(float)
    weights *= eligible
    probabilities: FloatArray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def _integrate_for_each_row(
    a: FloatArray, b: FloatArray, value: FloatArray, eligible: BoolArray
) -> FloatArray:
    """Integrate one bandit under many eligible sets, with two matrix products per grid.

    A grid starts at the highest lower bound, so rows that agree on that ad share a table.
    """
    lower_bounds, _, _ = _compute_bounds(a, b, value)
    anchors = (eligible * lower_bounds).argmax(axis=-1)
    weights = np.empty(eligible.shape)
    for anchor in set(anchors.tolist()):
        rows = anchors == anchor
        hazard, cdf = _tabulate(a, b, value, eligible[rows].any(axis=0))
        log_joint_cdf = eligible[rows].astype(np.float32) @ np.log(cdf).T
        weights[rows] = np.exp(np.maximum(log_joint_cdf, np.log(_MIN_JOINT_CDF))) @ hazard
    return weights


def _tabulate(
    a: FloatArray, b: FloatArray, value: FloatArray, eligible: BoolArray
) -> tuple[Float32Array, Float32Array]:
    """Return each ad's mass / CDF, and its CDF, on a grid. Both are shaped (..., points, ads)."""
    point_count = 256 if a.size <= 128 else 32
    level, width = _build_grid(a, b, value, eligible, point_count)
    log_scale = np.where(eligible, _log_gamma(a + b) - _log_gamma(a) - _log_gamma(b), -1e300)
    if value.min() == value.max():  # one matrix product then covers all ads, five times faster
        x = level / value.max()
        logs = np.concatenate((np.log(x), np.log1p(-x), np.ones_like(x), np.log(width)), axis=-1)
        factors = a - 1, b - 1, log_scale - np.log(value), np.ones_like(a)
        log_mass = logs @ np.stack(factors, axis=-2)
    else:
        x = np.minimum(level / value, 1 - 1e-15)
        a, b, log_scale = a[..., None, :], b[..., None, :], log_scale[..., None, :]
        fraction_in_support = np.clip((value - level) / width + 0.5, 1e-99, 1)
        log_mass = (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) + log_scale
        log_mass += np.log(fraction_in_support * width / value)

    mass = np.empty(log_mass.shape, np.float32)
    np.exp(np.clip(log_mass, -40, 0, out=mass, casting="same_kind"), out=mass)
    cdf = _build_tail_integrator(point_count) @ mass
    np.clip(np.subtract(1, cdf, out=cdf), 1e-7, 1, out=cdf)
    return np.divide(mass, cdf, out=mass), cdf


def _compute_bounds(
    a: FloatArray, b: FloatArray, value: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the effective lower and upper bound of value × Beta(a, b), and its deviation."""
    total = a + b
    mean = a / total
    deviation = np.sqrt(mean * (1 - mean) / (total + 1))
    lower = np.maximum(mean - 5 * deviation, 1e-9 * mean)
    upper = np.minimum(mean + 5 * deviation + 12 / total, 1)
    return value * lower, value * upper, value * deviation


def _build_grid(
    a: FloatArray, b: FloatArray, value: FloatArray, eligible: BoolArray, point_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the levels that the maximum can reach and their spacing, shaped (..., points, 1).

    Narrow posteriors matter only near the lowest level, so the spacing grows geometrically.
    """
    lower_bounds, upper_bounds, deviations = _compute_bounds(a, b, value)
    lower_bounds = lower_bounds * eligible
    low = lower_bounds.max(axis=-1, keepdims=True)
    high = (upper_bounds * eligible).max(axis=-1, keepdims=True)
    scale = 4 * np.where(lower_bounds == low, deviations, 0).max(axis=-1, keepdims=True)
    growth = np.log1p((high - low) / scale) / point_count
    offsets = scale * np.exp(growth * np.arange(0.5, point_count))
    return (low - scale + offsets)[..., None], (growth * offsets)[..., None]


@cache
def _build_tail_integrator(point_count: int) -> Float32Array:
    """Build the matrix that integrates upward: the trapezoid rule with Euler-Maclaurin's term."""
    trapezoid = np.triu(np.ones((point_count, point_count)), 1) + np.eye(point_count) / 2
    correction = (np.eye(point_count, k=1) - np.eye(point_count, k=-1)) / 24
    correction[[0, -1]] = 0
    return (trapezoid + correction).astype(np.float32)


def _log_gamma(x: FloatArray) -> FloatArray:
    """Stirling's series, accurate to 0.0005 for x ≥ 1. It avoids a dependency on SciPy."""
    correction = (1 / 12 - 1 / (360 * x * x)) / x
    series: FloatArray = (x - 0.5) * np.log(x) - x + np.log(2 * np.pi) / 2 + correction
    return series
