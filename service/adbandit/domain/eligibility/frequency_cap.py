"""Rules that limit how often one user sees an ad."""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

from adbandit.domain.array_types import BoolArray
from adbandit.domain.eligibility.base import AdList, Rule, SlotBatch, build_mask
from adbandit.domain.validation import StrictModel

_IMPRESSION_RECORD = struct.Struct("<Id")  # ad number, Unix time


class FrequencyCap(StrictModel):
    """At most `impressions` for one user in any sliding window of `per_s` seconds."""

    impressions: Annotated[int, Field(ge=1, le=1000)]
    per_s: Annotated[float, Field(gt=0, le=366 * 86_400)]


class FrequencySettings(StrictModel):
    frequency_cap: FrequencyCap | None = None


class FrequencyRule(Rule):
    settings_model = FrequencySettings

    def __init__(self, ads: AdList) -> None:
        self._has_cap = np.array([ad.frequency_cap is not None for ad in ads.settings], dtype=bool)
        self.is_active = bool(self._has_cap.any())


class NeedsUser(FrequencyRule):
    """A cap cannot be enforced for an anonymous visitor, so the ad is not served to one."""

    reason = "needs_user"

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        is_anonymous = [columns is None for columns in slots.capped_columns or ()]
        if not any(is_anonymous):
            return None
        return self._has_cap if all(is_anonymous) else np.outer(is_anonymous, self._has_cap)


class FrequencyCapReached(FrequencyRule):
    reason = "frequency_cap"

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        if not (slots.capped_columns and any(slots.capped_columns)):
            return None
        return build_mask([columns or () for columns in slots.capped_columns], len(self._has_cap))


class UserHistory:
    """One user's impressions of capped ads that are still inside their windows."""

    def __init__(self, stored: bytes, caps: Mapping[int, FrequencyCap], now: float) -> None:
        """`caps` is keyed by ad number."""
        self._caps, self._now = caps, now
        self._impressions: list[tuple[int, float]] = [
            (ad_number, time)
            for ad_number, time in _IMPRESSION_RECORD.iter_unpack(stored)
            if ad_number in caps and time + caps[ad_number].per_s > now
        ]
        self.is_modified = False

    def list_capped_ad_numbers(self) -> list[int]:
        if not self._impressions:
            return []
        counts = Counter(ad_number for ad_number, _ in self._impressions)
        return [
            number for number, count in counts.items() if count >= self._caps[number].impressions
        ]

    def record_impression(self, ad_number: int) -> None:
        if ad_number in self._caps:
            self._impressions.append((ad_number, self._now))
            self.is_modified = True

    def serialize(self) -> tuple[bytes, int]:
        """Return the record to store and its time to live in seconds."""
        record = b"".join([_IMPRESSION_RECORD.pack(*each) for each in self._impressions])
        expiry = max([time + self._caps[number].per_s for number, time in self._impressions])
        return record, math.ceil(expiry - self._now) + 1
