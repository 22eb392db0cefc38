"""A one-way random-effects model for each ad: its Gaussian posterior and its prior variance.

Arrays are shaped (values, ads). Cell (v, a) has a measurement of `intercept[a] + effect[v, a]`
with precision `weights[v, a]`. Intercepts have a flat prior, and effects have N(0, prior_variance).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adbandit.domain.array_types import FloatArray

# The prior over `prior_variance` is a spike at 0 and a log-uniform slab over these values.
SLAB_VARIANCES = np.geomspace(0.17, 1.0, 12) ** 2
EPSILON = 1e-12


class Solution(NamedTuple):
    residuals: FloatArray  # posterior mean of the effect ÷ prior_variance; also defined at 0
    marginal_weights: FloatArray  # 1 / (1 / weights + prior_variance)


class SharedEffect(NamedTuple):
    """Another effect in the model, which is constant along `axes` and absorbs some residual."""

    axes: tuple[int, ...]
    prior_precision: float


class VarianceEstimate(NamedTuple):
    mean: float
    slab_probability: float


def solve_effects(
    weighted_sums: FloatArray, weights: FloatArray, prior_variance: float
) -> Solution:
    """`weighted_sums` is each measurement times its weight."""
    shrinkage = 1 / (1 + prior_variance * weights)
    marginal_weights, residuals = weights * shrinkage, weighted_sums * shrinkage
    residuals -= marginal_weights * (
        residuals.sum(axis=0) / (marginal_weights.sum(axis=0) + EPSILON)
    )
    return Solution(residuals, marginal_weights)


def estimate_prior_variance(
    solution: Solution,
    prior_variance: float,
    slab_probability: float,
    shared_effects: Sequence[SharedEffect],
) -> VarianceEstimate:
    """Update the prior variance from a `solution` at `prior_variance`.

    The restricted likelihood is replaced by the scaled χ² with the same score and information.
    These are the traces of P and P², where P is diag(weights) with `shared_effects` projected out.
    """
    residuals, weights = solution
    squares = weights * weights
    diagonal, square_diagonal = weights, squares
    for axes, precision in shared_effects:
        inverse_totals = 1 / (weights.sum(axes, keepdims=True) + precision + EPSILON)
        complements = 1 - weights * inverse_totals
        diagonal = diagonal * complements
        square_sums = squares.sum(axes, keepdims=True) * inverse_totals**2
        square_diagonal = square_diagonal * (2 * complements + (square_sums - 1))
    trace, square_trace = diagonal.sum(), square_diagonal.sum()

    variances = np.append(SLAB_VARIANCES, 0)
    posterior = np.full(len(variances), slab_probability / len(SLAB_VARIANCES))
    posterior[-1] = 1 - slab_probability
    if square_trace > 1e-6:
        total_variances = variances + max(trace / square_trace - prior_variance, EPSILON)
        mean_square = np.vdot(residuals, residuals) / square_trace
        deviances = np.log(total_variances) + mean_square / total_variances
        posterior *= np.exp((deviances.min() - deviances) * (trace**2 / square_trace / 2))
    posterior /= posterior.sum()
    return VarianceEstimate(float(posterior @ variances), float(1 - posterior[-1]))


def compute_contrast_variances(weights: FloatArray, prior_variance: float) -> FloatArray:
    """Return the posterior variance of each effect minus its ad's weighted mean effect."""
    shrinkage = 1 / (1 + prior_variance * weights)
    intercept_variances = 1 / (weights * shrinkage).sum(axis=0)
    variances = shrinkage * (prior_variance + shrinkage * intercept_variances)
    return np.maximum(variances - 1 / weights.sum(axis=0), 0)
