"""The prior on each ad: its rate is Gamma distributed, with parameters by empirical Bayes."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto.gamma import compute_discount, sum_over_ads
from adbandit.policies.base import Counts

HYPERPRIOR_EXPOSURE = 50  # with half a click, so the mean starts at 1%
HYPERPRIOR_VARIANCE = 0.3
HYPERPRIOR_AD_COUNT = 3  # the weight of `HYPERPRIOR_VARIANCE`, in well-measured ads
MAX_VARIANCE = 2.0
MIN_VARIANCE = 0.1  # added to the estimate, so that an outlier among similar ads is explored
WARM_START_VARIANCE = 0.02  # of the log rate, between an ad's `prior` setting and this placement
WARM_START_HALF_LIFE = 200  # clicks


def compute_relative_value(value: FloatArray) -> FloatArray:
    """The divisor of each ad's prior rate.

    Cheap clicks often come more easily, so an ad of low value is presumed to earn as much as the
    typical ad. One of high value is presumed to earn more, by half of its excess value.
    """
    relative_value: FloatArray = value * (value.shape[-1] / sum_over_ads(value))
    return relative_value / np.maximum(1, (1 + relative_value) / 2)


def fit_prior(
    reward: FloatArray, exposure: FloatArray, mean: FloatArray, variance: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """One fixed-point step from `mean` and relative `variance` towards their estimates.

    `exposure` is divided by relative value. A `mean` of 0 starts from the pooled rate.
    """
    total_reward = sum_over_ads(reward)
    pooled_mean = (total_reward + 0.5) / (sum_over_ads(exposure) + HYPERPRIOR_EXPOSURE)
    shape = 1 / np.where(mean > 0, variance, HYPERPRIOR_VARIANCE)
    mean = np.where((mean > 0) & (total_reward > 20), mean, pooled_mean)

    # The score equation of the negative binomial, in which the leader counts as only one ad.
    shrinkage = shape / (shape + mean * exposure)
    mean = (sum_over_ads(shrinkage * reward) + 0.5) / (
        sum_over_ads(shrinkage * exposure) + 0.5 / pooled_mean
    )
    # MacKay's update: squared effects divided by the effective number of measured ads.
    shrinkage = shape / (shape + mean * exposure)
    effects = shrinkage * (1 + reward / shape)
    measured_count = np.maximum(sum_over_ads(1 - effects * shrinkage), 0)
    variance = (sum_over_ads((effects - 1) ** 2) + HYPERPRIOR_AD_COUNT * HYPERPRIOR_VARIANCE) / (
        measured_count + HYPERPRIOR_AD_COUNT
    )
    return mean, np.minimum(variance, MAX_VARIANCE)


def compute_warm_start(counts: Counts, age: FloatArray) -> tuple[FloatArray, FloatArray] | None:
    """The reward and exposure that each ad's `prior` setting adds, if any ad has one.

    They are a measurement made elsewhere, whose error grows with `age`, so a wrong one is overcome.
    """
    impressions, clicks = counts.prior_impressions, counts.prior_clicks
    if impressions is None or clicks is None:
        return None
    # Many impressions without a click are strong evidence too, so the typical rate sets a minimum.
    typical_rate = (sum_over_ads(counts.reward) + 1) / (sum_over_ads(counts.impressions) + 1000)
    shape = np.maximum(clicks, impressions * typical_rate)
    discount = compute_discount(shape, WARM_START_VARIANCE * (1 + age / WARM_START_HALF_LIFE))
    return discount * clicks, discount * impressions
