"""Rules for ads that have reached a lifetime or daily impression cap."""

from typing import Annotated

import numpy as np
from pydantic import Field

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.domain.eligibility.base import AdList, ImpressionTotals, Rule, SlotBatch
from adbandit.domain.validation import StrictModel

Cap = Annotated[int, Field(ge=0, le=10**15)]


class CapacitySettings(StrictModel):
    max_impressions: Cap | None = None
    daily_impressions: Cap | None = None


class CapacityRule(Rule):
    """A hard limit on impressions, set by the ad setting that `reason` names."""

    settings_model = CapacitySettings

    def __init__(self, ads: AdList) -> None:
        caps = [getattr(ad, self.reason) for ad in ads.settings]
        self._caps: FloatArray = np.array([np.inf if cap is None else cap for cap in caps], float)
        self.is_active = bool(np.isfinite(self._caps).any())

    def get_remaining_impressions(self, totals: ImpressionTotals) -> FloatArray:
        raise NotImplementedError

    def find_excluded(self, slots: SlotBatch) -> BoolArray:
        assert slots.totals
        return self.get_remaining_impressions(slots.totals) <= 0


class LifetimeCap(CapacityRule):
    reason = "max_impressions"

    def get_remaining_impressions(self, totals: ImpressionTotals) -> FloatArray:
        return self._caps - totals.lifetime


class DailyCap(CapacityRule):
    reason = "daily_impressions"

    def get_remaining_impressions(self, totals: ImpressionTotals) -> FloatArray:
        return self._caps - totals.today
