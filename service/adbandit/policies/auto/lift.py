"""The model-based estimate of the reward gained over even rotation."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto import prior
from adbandit.policies.auto.gamma import EPSILON, sum_over_ads
from adbandit.policies.auto.state import State
from adbandit.policies.base import LiftEstimate

FIT_STEPS = 30
Z_95 = 1.96
# The relative error of reward that is extrapolated to impressions which an ad did not get. It
# covers undetected drift and a misfit prior, and is calibrated on generated scenarios.
EXTRAPOLATION_ERROR = 0.18


def estimate_lift(state: State, value: FloatArray) -> LiftEstimate:
    """Compare the reward with each ad's lifetime rate times its exposure under even rotation."""
    reward, exposure = state.seen_reward, state.average_regimes(state.lifetime_exposure)
    rotation_exposure = state.average_regimes(state.rotation_exposure)
    relative_value = prior.compute_relative_value(value)
    mean, variance = state.prior_mean, state.prior_variance
    for _ in range(FIT_STEPS):
        mean, variance = prior.fit_prior(reward, exposure / relative_value, mean, variance)
    shape, prior_exposure = reward + 1 / variance, relative_value / (mean * variance)
    baselines = value * rotation_exposure * shape / (exposure + prior_exposure)

    shrinkage = prior_exposure / (exposure + prior_exposure)
    prior_mean_precision = sum_over_ads(1 - shrinkage) / variance + 0.5
    extrapolated_fraction = np.maximum(1 - exposure / (rotation_exposure + EPSILON), 0)
    error_variance = (
        (value**2 * reward).sum()
        + (baselines**2 / shape).sum()
        + (sum_over_ads(baselines * shrinkage) ** 2 / prior_mean_precision).sum()
        + (EXTRAPOLATION_ERROR * (baselines * extrapolated_fraction).sum()) ** 2
    )
    baseline, margin = float(baselines.sum()), Z_95 * float(np.sqrt(error_variance))
    total_reward = float((value * reward).sum())
    extra_reward = total_reward - baseline
    high = min(extra_reward + margin, total_reward)
    return LiftEstimate(extra_reward, extra_reward - margin, high, baseline)
