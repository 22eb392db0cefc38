"""The settings of a campaign, and its stored record."""

import time
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from adbandit.domain.campaign_terms import MICROS, CampaignTerms
from adbandit.domain.eligibility.frequency_cap import FrequencySettings
from adbandit.domain.eligibility.schedule import ScheduleSettings
from adbandit.domain.eligibility.targeting import TargetingSettings
from adbandit.domain.records import PatchableRecord
from adbandit.domain.settings import ConversionWindow, Creative, Prior
from adbandit.domain.validation import Id, TimeText, TimezoneName, parse_interval

MAX_CAMPAIGNS = 100_000  # including deleted ones, whose invoices remain
MAX_CAMPAIGN_ADS = 100
MAX_CAMPAIGN_PLACEMENTS = 1000


def _validate_precision(amount: float) -> float:
    if Decimal(str(amount)) * MICROS % 1:
        raise ValueError("should have at most 6 decimal places")
    return amount


def convert_to_micros(amount: float | None) -> int | None:
    return None if amount is None else int(Decimal(str(amount)) * MICROS)


# At most 15 significant digits, which a float represents exactly.
Money = Annotated[float, Field(ge=0, le=1e9), AfterValidator(_validate_precision)]
Goal = Annotated[int, Field(ge=1, le=10**12)]
Label = Annotated[str, Field(min_length=1, max_length=200)]


class CampaignAdSettings(Creative):
    paused: bool = False
    prior: Prior | None = None


class CampaignSettings(FrequencySettings, TargetingSettings, ScheduleSettings):
    advertiser: Label | None = None
    category: Label | None = Field(None, description="One advertiser of a category per page.")
    placements: Annotated[list[Id], Field(min_length=1, max_length=MAX_CAMPAIGN_PLACEMENTS)]
    paused: bool = False
    starts_at: TimeText | None = None
    ends_at: TimeText | None = None
    timezone: TimezoneName = Field("UTC", description="For the flight and the schedule.")
    impressions: Goal | None = None
    clicks: Goal | None = None
    budget: Annotated[Money, Field(gt=0)] | None = None
    cpm: Money | None = None
    cpc: Money | None = None
    pacing: Literal["even", "asap"] | None = Field(
        None, description="By default `even` with a goal and `ends_at`, and otherwise `asap`."
    )
    conversion_window_s: ConversionWindow | None = None

    @property
    def cpm_micros(self) -> int | None:
        return convert_to_micros(self.cpm)

    @property
    def cpc_micros(self) -> int | None:
        return convert_to_micros(self.cpc)

    @property
    def budget_micros(self) -> int | None:
        return convert_to_micros(self.budget)

    @property
    def is_limited(self) -> bool:
        return bool(self.impressions or self.clicks or self.budget)

    @property
    def is_paced(self) -> bool:
        return self.is_limited and self.ends_at is not None and self.pacing != "asap"

    def get_flight_interval(self) -> tuple[float, float]:
        """Return the half-open interval in Unix time. An omitted bound is infinite."""
        return parse_interval(self.starts_at, self.ends_at, ZoneInfo(self.timezone))

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        start_time, end_time = self.get_flight_interval()
        violations = {
            "ends_at should come after starts_at": start_time >= end_time,
            "placements has a duplicate": len(set(self.placements)) < len(self.placements),
            "set cpm or cpc, not both": self.cpm is not None and self.cpc is not None,
            "set impressions or clicks, not both": self.impressions and self.clicks,
            "budget requires a cpm or cpc above 0": self.budget and not (self.cpm or self.cpc),
            'pacing "even" requires ends_at and one of impressions, clicks or budget': (
                self.pacing == "even" and not self.is_paced
            ),
        }
        if messages := [message for message, is_violated in violations.items() if is_violated]:
            raise ValueError("; ".join(messages))
        return self


class CampaignRecord(PatchableRecord):
    """A deleted campaign keeps its record, so that it can still be settled and invoiced."""

    id: str
    revision: int = 0
    created_at: float = Field(default_factory=time.time)
    deleted: bool = False
    ads: dict[str, PatchableRecord] = Field({})  # the fields are those of `CampaignAdSettings`
    all_placements: list[str] = Field([])  # every placement that it has ever listed
    all_ad_ids: list[str] = Field([])  # every id, as CAMPAIGN.AD, that its ads have ever had

    @cached_property
    def settings(self) -> CampaignSettings:
        return CampaignSettings.model_validate(self.fields)

    @cached_property
    def terms(self) -> CampaignTerms:
        settings = self.settings
        return CampaignTerms(
            id=self.id,
            revision=self.revision,
            advertiser=settings.advertiser,
            category=settings.category and settings.category.lower(),
            cpm_micros=settings.cpm_micros,
            cpc_micros=settings.cpc_micros,
            is_limited=settings.is_limited,
            is_paced=settings.is_paced,
            timezone=settings.timezone,
            conversion_window_s=settings.conversion_window_s,
        )
