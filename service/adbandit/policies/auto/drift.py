"""Change over time, under two regimes: a move of total reward is the level's, or the ads' own.

Hazards and drift are per unit of log time, ln(age). A rate of change that is learned while nothing
changes falls as 1 / age, and so the cost of exploring for a change grows logarithmically.
"""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto.gamma import (
    EPSILON,
    compute_discount,
    compute_log_likelihood,
    sum_over_ads,
    update_weights,
)
from adbandit.policies.auto.level import compute_level_stability, update_level
from adbandit.policies.auto.state import State

# Each pair is for the level regime, then the ad regime.
INITIAL_REGIME_WEIGHTS = np.array([0.97, 0.03])
REGIME_EXIT_RATES = np.array([0.3, 6.0])
REGIME_DRIFT_VARIANCES = np.array([0.0005, 0.02])  # of each ad's log rate
STABILITY_SCALE = 2  # errs towards the level, which biases no comparison between ads
TREND_RATE = 20  # the trend is a moving average over 1 / TREND_RATE of the age
LOG_TIME_OFFSET = 600  # clicks
# The delay distribution is only approximated, so changes are inferred over many delays.
LOG_TIME_OFFSET_PER_PENDING_CLICK = 60
DISPERSION_PER_PENDING_CLICK = 0.3


def apply_drift(
    state: State, reward: FloatArray, impressions: FloatArray, pending_ratio: FloatArray
) -> FloatArray:
    """Move `state` forward over a refresh in which `impressions` earned `reward`.

    Returns their exposure. `pending_ratio` is the mean click delay divided by their duration.
    """
    expected = impressions * state.rate[0]
    total_reward, total_expected = sum_over_ads(reward), sum_over_ads(expected) + EPSILON
    shares = expected / total_expected
    squared_shares = shares * shares
    past_reward = sum_over_ads(state.seen_reward) + EPSILON
    pending_reward = total_expected * pending_ratio
    offset = LOG_TIME_OFFSET + LOG_TIME_OFFSET_PER_PENDING_CLICK * pending_reward
    log_time_steps = np.log1p(total_reward / (state.age + offset))
    log_time_step = sum_over_ads(shares * log_time_steps)

    # Quasi-likelihood: evidence counts less while delay or a lack of data blurs `expected`.
    dispersion = 1 + DISPERSION_PER_PENDING_CLICK * pending_reward + total_expected / past_reward
    ad_variance = sum_over_ads(squared_shares / state.shape[0]) + EPSILON
    level_weight = 1 / (dispersion + total_expected * ad_variance)
    factor = update_level(
        state.level_filters,
        level_weight * total_reward,
        level_weight * total_expected,
        np.log1p(total_reward / (past_reward + offset)),
    )
    log_factor = np.log(factor)
    state.prior_mean *= factor
    state.segment_log_scale += log_factor

    # In the ad regime the trend of the level is the ads' own, each in proportion to its share.
    state.transient_log_level += log_factor
    trend_step = state.transient_log_level * -np.expm1(-TREND_RATE * log_time_step)
    state.transient_log_level -= trend_step
    loadings = shares / (sum_over_ads(squared_shares) + EPSILON)
    factors = np.empty_like(state.rate)
    factors[0], factors[1] = factor, np.exp(log_factor + trend_step * (loadings - 1))
    state.statistics[1:] /= factors

    drift_variances = np.multiply.outer(REGIME_DRIFT_VARIANCES, log_time_steps)
    discounts = compute_discount(state.shape, drift_variances)
    state.statistics[:2] *= discounts
    log_likelihoods = compute_log_likelihood(
        reward, impressions, state.rate * factors, state.shape * discounts
    )
    update_weights(state.regime_weights, sum_over_ads(log_likelihoods) / dispersion)
    _mix_regimes(state, log_time_step)

    # Under a volatile level only the split of the reward among the ads says anything about them.
    stability = compute_level_stability(
        state.level_filters, STABILITY_SCALE * level_weight / ad_variance
    )
    return impressions * (stability + (1 - stability) * total_reward / (total_expected * factor))


def _mix_regimes(state: State, log_time_step: FloatArray) -> None:
    """Move weight between the regimes. Weight that enters a regime brings its statistics along."""
    weights = state.regime_weights
    outflows = weights * -np.expm1(-np.multiply.outer(REGIME_EXIT_RATES, log_time_step))
    weights += outflows[::-1] - outflows
    state.statistics += outflows[::-1] / weights * (state.statistics[:, ::-1] - state.statistics)
