"""Anytime-valid intervals and winner tests. docs/evaluation/winners.md derives them.

Each is built on a statistic that is a nonnegative supermartingale under its null hypothesis. By
Ville's inequality, the probability that such a statistic ever exceeds 1/α is at most α.
"""

import math
from collections.abc import Iterable

import numpy as np

from adbandit.domain.array_types import BoolArray, FloatArray

ALPHA = 0.05
# A large λ gives the tightest bound on few samples, and a small λ on many. All are tried, with
# both signs, under a union bound.
_LAMBDA_GRID = 3.2 / 2.0 ** np.arange(15)
_LOG_REJECTION_THRESHOLD = math.log(2 * len(_LAMBDA_GRID) / ALPHA)
# The alternative hypotheses of the winner test: log rate ratios from 25-fold down to 1.3%.
_LOG_RATE_RATIOS = _LAMBDA_GRID[:9]
_EPSILON = 1e-300  # prevents division by zero


def compute_rate_interval(
    impressions: FloatArray, reward: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return bounds on each ad's expected reward, averaged over its impressions so far."""
    impressions, reward = np.maximum(impressions, 1)[..., None], reward[..., None]

    def compute_bounds(lambdas: FloatArray) -> FloatArray:
        exponents = (lambdas * reward - _LOG_REJECTION_THRESHOLD) / impressions
        bounds: FloatArray = np.expm1(exponents) / np.expm1(lambdas)
        return bounds

    lower = compute_bounds(_LAMBDA_GRID).max(axis=-1)
    upper = compute_bounds(-_LAMBDA_GRID).min(axis=-1)
    return lower.clip(0, 1), upper.clip(0, 1)


def compute_lift_interval(strata: Iterable[tuple[float, float, float]]) -> tuple[float, float]:
    """Return bounds on the reward gained over a uniform split.

    `strata` has (holdout share, policy reward, holdout reward) for each share that was ever set.
    """
    lambdas = np.stack([_LAMBDA_GRID, -_LAMBDA_GRID])
    log_martingale = np.zeros_like(lambdas)
    # A λ that could make the martingale negative gives NaN, which fmax and fmin skip.
    with np.errstate(divide="ignore", invalid="ignore"):
        for holdout_share, policy_reward, holdout_reward in strata:
            log_martingale += policy_reward * np.log1p(lambdas)
            log_martingale += holdout_reward * np.log1p(lambdas * (1 - 1 / holdout_share))
    lower, upper = (log_martingale - _LOG_REJECTION_THRESHOLD) / lambdas
    return (
        float(np.fmax.reduce(lower, initial=-np.inf)),
        float(np.fmin.reduce(upper, initial=np.inf)),
    )


def estimate_observed_click_fraction(
    impressions: FloatArray, ages_s: FloatArray, mean_log_delay: FloatArray | float
) -> FloatArray:
    """Estimate the fraction of each hour's and ad's clicks that have already arrived.

    It assumes the worst case, in which the ad's impressions were the last of the hour, and
    exponential delays. `ages_s` is the time since each hour started, and `mean_log_delay` the mean
    of ln(1 + delay in seconds) over the clicks so far.
    """
    mean_delay_s = np.maximum(np.expm1(mean_log_delay) * math.exp(np.euler_gamma), 1e-3)
    share = impressions / np.maximum(impressions.sum(axis=-1, keepdims=True), 1)
    # Both times are in units of the mean delay.
    duration = np.maximum(share * ages_s.clip(60, 3600)[:, None] / mean_delay_s, 1e-9)
    time_since_end = np.maximum(ages_s - 3600, 0)[:, None] / mean_delay_s
    observed_fraction: FloatArray = 1 + np.exp(-time_since_end) * np.expm1(-duration) / duration
    return observed_fraction


def find_winner(
    impressions: FloatArray, reward: FloatArray, observed_fraction: FloatArray, value: FloatArray
) -> int | None:
    """Return the index of the ad that earns significantly more than every other, if any.

    The counts are shaped [hours, ads].
    """
    if len(value) < 2:
        return None
    exposure = impressions / value  # if ads earn the same, clicks are proportional to this
    leader = _find_leader(exposure, reward)
    log_ratios = compute_log_likelihood_ratios(exposure, reward, observed_fraction, leader)
    return leader if is_significant_winner(log_ratios, leader) else None


def compute_log_likelihood_ratios(
    exposure: FloatArray, reward: FloatArray, observed_fraction: FloatArray | float, ad: int
) -> FloatArray:
    """Return the log likelihood ratios that `ad` leads each ad, shaped [rate ratios, ..., ads].

    The counts are shaped [..., hours, ads], and the result is additive over hours. To be
    conservative, the other ads' exposure is scaled down by their `observed_fraction`.
    """
    share, pair_reward = _compute_pairwise_counts(exposure, reward, observed_fraction, ad)
    own_reward = reward[..., ad, None].sum(axis=-2)
    return np.stack(
        [
            log_ratio * own_reward
            - (pair_reward * np.log1p(share * math.expm1(log_ratio))).sum(axis=-2)
            for log_ratio in _LOG_RATE_RATIOS
        ]
    )


def is_significant_winner(log_likelihood_ratios: FloatArray, ad: int) -> BoolArray:
    """Return whether `ad` leads every other ad, with α divided among the ads."""
    ad_count = log_likelihood_ratios.shape[-1]
    threshold = math.log(len(_LOG_RATE_RATIOS) * ad_count / ALPHA)
    is_leading = np.logaddexp.reduce(log_likelihood_ratios) >= threshold
    is_winner: BoolArray = np.delete(is_leading, ad, axis=-1).all(axis=-1)
    return is_winner


def _find_leader(exposure: FloatArray, reward: FloatArray) -> int:
    """Return the only ad that can be the winner.

    The ad with the best total may only have been served in better hours (Simpson's paradox), so
    it is replaced while another ad leads it within the hours.
    """
    candidates = np.argsort(-reward.sum(axis=0) / np.maximum(exposure.sum(axis=0), _EPSILON))
    while len(candidates) > 1:
        share, pair_reward = _compute_pairwise_counts(
            exposure[:, candidates], reward[:, candidates], observed_fraction=1, ad=0
        )
        is_ahead = (share * pair_reward).sum(axis=0) > reward[:, candidates[0]].sum() + 1e-6
        is_ahead[0] = False
        candidates = candidates[is_ahead] if is_ahead.any() else candidates[:1]
    return int(candidates[0])


def _compute_pairwise_counts(
    exposure: FloatArray, reward: FloatArray, observed_fraction: FloatArray | float, ad: int
) -> tuple[FloatArray, FloatArray]:
    """For each hour and pair of `ad` and another ad: `ad`'s expected share, and the reward."""
    own_exposure = exposure[..., ad, None]
    share = own_exposure / np.maximum(own_exposure + observed_fraction * exposure, _EPSILON)
    return share, reward[..., ad, None] + reward
