"""The ad-by-segment effect: a segment borrows from the others as far as their ad effects agree."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto.gamma import EPSILON, compute_discount, sum_over_ads, update_weights
from adbandit.policies.auto.state import State

VARIANCES = np.array([0.02, 0.5])  # candidates for the ad-by-segment effect, log scale
SCALE_PRIOR_CLICKS = 2  # the weight of the prior that all segments have the same level


def borrow_from_segments(
    state: State, reward: FloatArray, exposure: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The reward, exposure and age that each segment gains from the others.

    Updates each segment's scale and variance in `state`.
    """
    scale = np.exp(state.segment_log_scale)
    scaled_exposure = exposure * scale
    discount = compute_discount(reward, state.segment_variance)
    other_reward = _sum_other_segments(discount * reward)
    other_exposure = _sum_other_segments(discount * scaled_exposure)

    # Given an ad's total reward, this segment's part is binomial if the segments agree.
    fraction = scaled_exposure / (scaled_exposure + other_exposure + EPSILON)
    total_reward = reward + other_reward
    residual = reward - fraction * total_reward
    information = total_reward * fraction * (1 - fraction)
    inflation = 1 + np.multiply.outer(VARIANCES, information)
    deviances = np.log(inflation) + residual**2 / (information + 0.1) / inflation
    weights = np.ones((len(VARIANCES), *scale.shape))
    update_weights(weights, -0.5 * sum_over_ads(deviances))
    state.segment_variance[...] = np.tensordot(VARIANCES, weights, 1)

    # Half a Newton step for the scale, since the other segments take theirs simultaneously.
    ad_weights = compute_discount(information, state.segment_variance)
    log_scale = state.segment_log_scale
    prior_gradient = SCALE_PRIOR_CLICKS * (log_scale.mean(axis=-2, keepdims=True) - log_scale)
    step = (sum_over_ads(ad_weights * residual) + prior_gradient) / (
        sum_over_ads(ad_weights * information) + SCALE_PRIOR_CLICKS
    )
    log_scale += 0.5 * np.clip(step, -1, 1)

    other_exposure /= scale
    typical_rate = (sum_over_ads(other_reward) + 1) / (sum_over_ads(other_exposure) + 1)
    discount = compute_discount(other_exposure * typical_rate, state.segment_variance)
    other_age = _sum_other_segments(state.age)
    return discount * other_reward, discount * other_exposure, discount * other_age


def _sum_other_segments(values: FloatArray) -> FloatArray:
    return np.maximum(values.sum(axis=-2, keepdims=True) - values, 0)
