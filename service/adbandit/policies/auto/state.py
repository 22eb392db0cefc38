"""Named views of the arrays that `auto` carries from one refresh to the next."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.auto.level import LEVEL_FILTER_COUNT
from adbandit.policies.base import Counts, Memory

PER_AD_ROW_COUNT = 22
OVERALL_ROW_COUNT = 10 + 3 * LEVEL_FILTER_COUNT


class State:
    """Views of a `Memory`, updated in place. Exposure is impressions at the current level.

    Each array is shaped (..., segments, ads) or (..., segments, 1). Those marked "by regime" have
    one more leading axis: the level regime, then the ad regime.
    """

    def __init__(self, memory: Memory) -> None:
        per_ad, overall = self.memory = memory
        # The counts already absorbed, so that any worker can continue from any copy.
        self.seen_impressions: FloatArray = per_ad[0]
        self.seen_reward: FloatArray = per_ad[1]
        self.pending_impressions: FloatArray = per_ad[2]  # their clicks may still arrive
        self.age: FloatArray = per_ad[3]  # the segment's reward while this ad was live
        # Sufficient statistics by regime. The first two are discounted for drift.
        self.statistics: FloatArray = per_ad[4:12].reshape(4, 2, *per_ad.shape[1:], copy=False)
        self.reward: FloatArray = self.statistics[0]
        self.exposure: FloatArray = self.statistics[1]
        self.lifetime_exposure: FloatArray = self.statistics[2]
        self.rotation_exposure: FloatArray = self.statistics[3]  # under even rotation
        # The Gamma posterior by regime, and the exploration index derived from it.
        self.rate: FloatArray = per_ad[12:14]
        self.shape: FloatArray = per_ad[14:16]
        self.index: FloatArray = per_ad[16:18]
        self.inverse_deviation: FloatArray = per_ad[18:20]
        self.z_score: FloatArray = per_ad[20:22]

        self.time: FloatArray = overall[0]  # of the last refresh
        self.traffic_age_s: FloatArray = overall[1]  # since the first impression
        self.held_s: FloatArray = overall[2]  # since pending impressions were last released
        self.prior_mean: FloatArray = overall[3]  # of the rate over the ads
        self.prior_variance: FloatArray = overall[4]  # relative to `prior_mean` squared
        self.segment_log_scale: FloatArray = overall[5]  # the level against other segments
        self.segment_variance: FloatArray = overall[6]  # of the ad-by-segment effects
        self.transient_log_level: FloatArray = overall[7]  # the log level minus its trend
        self.regime_weights: FloatArray = overall[8:10]
        self.level_filters: FloatArray = overall[10:]

    def average_regimes(self, values: FloatArray) -> FloatArray:
        average: FloatArray = values[0] + self.regime_weights[1] * (values[1] - values[0])
        return average


def is_compatible(memory: Memory) -> bool:
    """Whether `memory` has the layout of this version of the policy."""
    return (len(memory.per_ad), len(memory.overall)) == (PER_AD_ROW_COUNT, OVERALL_ROW_COUNT)


def copy_state(counts: Counts) -> State:
    """A copy of `counts.memory`, or zeros if that is missing or incompatible."""
    if counts.memory is not None and is_compatible(counts.memory):
        return State(Memory(np.copy(counts.memory.per_ad), np.copy(counts.memory.overall)))
    shape = counts.impressions.shape
    per_ad = np.zeros((PER_AD_ROW_COUNT, *shape))
    if counts.impressions.flags.fnc:  # operations are fastest on arrays of the same layout
        per_ad = np.moveaxis(np.zeros((*shape, PER_AD_ROW_COUNT), order="F"), -1, 0)
    return State(Memory(per_ad, np.zeros((OVERALL_ROW_COUNT, *shape[:-1], 1))))
