"""Gamma-Poisson arithmetic that every term of the model uses. Ads lie along the last axis."""

import numpy as np

from adbandit.domain.array_types import FloatArray

EPSILON = 1e-12


def sum_over_ads(values: FloatArray) -> FloatArray:
    totals: FloatArray = np.add.reduce(values, axis=-1, keepdims=True)
    return totals


def compute_discount(shape: FloatArray, variance: FloatArray | float) -> FloatArray:
    """The factor on reward and exposure that adds `variance` to the variance of the log rate.

    Under a Gamma distribution the log rate has a variance of about 1 / `shape`.
    """
    return 1 / (1 + variance * shape)


def compute_log_likelihood(
    reward: FloatArray, exposure: FloatArray, rate: FloatArray, shape: FloatArray
) -> FloatArray:
    """The log probability of `reward` under a Gamma prior with mean `rate`.

    This is the negative binomial by Stirling's formula, without the terms that ignore the prior.
    """
    expected = exposure * rate
    log_gain = np.log1p((reward - expected) / (shape + expected))
    fit: FloatArray = reward * np.log(rate) + (shape + reward) * log_gain
    return fit - 0.5 * np.log1p(reward / shape)


def update_weights(weights: FloatArray, log_likelihoods: FloatArray) -> None:
    """Apply Bayes' rule in place to hypotheses along the first axis. No weight reaches 0."""
    weights *= np.exp(np.maximum(log_likelihoods - np.maximum.reduce(log_likelihoods), -30))
    weights += EPSILON * np.maximum.reduce(weights)
    weights /= np.add.reduce(weights)
