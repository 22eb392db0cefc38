"""Campaigns in a scenario, and their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from adbandit.domain.array_types import FloatArray
from adbandit.domain.eligibility.targeting import TargetingSettings
from adbandit.formatting import format_table

Amount = Annotated[float, Field(ge=1e-6, le=1e12)]
Count = Annotated[int, Field(ge=1, le=10**12)]
COLUMN_FORMATS = {
    "policy": "",
    "campaign": "",
    "impressions": ",.0f",
    "clicks": ",.1f",
    "spend": ",.2f",
    "of goal": ".1%",
}


class ScenarioCampaign(TargetingSettings):
    ads: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    impressions: Count | None = None
    clicks: Count | None = None
    budget: Amount | None = None
    cpm: Amount | None = None
    cpc: Amount | None = None
    pacing: Literal["even", "asap"] = "even"
    starts_at_s: Annotated[float, Field(ge=0)] = 0.0
    ends_at_s: Amount | None = None  # by default, the end of the run

    @model_validator(mode="after")
    def _validate_field_combination(self) -> Self:
        if [self.impressions, self.clicks, self.budget].count(None) < 2:
            raise ValueError("give at most one of impressions, clicks and budget")
        if self.cpm and self.cpc:
            raise ValueError("give cpm or cpc, not both")
        if self.budget and not (self.cpm or self.cpc):
            raise ValueError("budget requires cpm or cpc")
        if self.ends_at_s is not None and self.ends_at_s <= self.starts_at_s:
            raise ValueError(
                f"ends_at_s ({self.ends_at_s:g}) is not after starts_at_s ({self.starts_at_s:g})"
            )
        return self

    @property
    def goal(self) -> float | None:
        return self.impressions or self.clicks or self.budget

    @property
    def prices(self) -> tuple[float, float]:
        """The price of an impression and of a click."""
        return (self.cpm or 0) / 1000, self.cpc or 0

    @property
    def goal_units(self) -> tuple[float, float]:
        """What an impression and a click each add toward the goal."""
        return self.prices if self.budget else (0, 1) if self.clicks else (1, 0)


def validate_campaign_ads(campaigns: Mapping[str, ScenarioCampaign], ad_count: int) -> None:
    owners: dict[int, str] = {}
    for name, campaign in campaigns.items():
        for ad in campaign.ads:
            if ad >= ad_count:
                raise ValueError(f"campaigns.{name}.ads: there is no ad {ad}")
            if owners.setdefault(ad, name) != name:
                raise ValueError(f"campaigns.{name}.ads: ad {ad} belongs to {owners[ad]}")


@dataclass
class CampaignResult:
    """One campaign in one run. The daily arrays are in the units of the goal."""

    name: str
    goal: float | None
    impressions: float
    clicks: float
    spend: float
    daily_delivered: FloatArray
    daily_planned: FloatArray  # as forecast at the start of each day


def summarize_campaigns(runs: Sequence[Sequence[CampaignResult]]) -> list[dict[str, Any]]:
    """Return each campaign's means over the runs, as JSON-compatible data."""
    fields = "impressions", "clicks", "spend", "daily_delivered", "daily_planned"
    return [
        {"campaign": results[0].name, "goal": results[0].goal}
        | {
            field: np.mean([getattr(result, field) for result in results], axis=0).tolist()
            for field in fields
        }
        for results in zip(*runs, strict=True)
    ]


def format_campaign_table(policy_summaries: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        row
        | {
            "policy": summary["policy"],
            "of goal": row["goal"] and sum(row["daily_delivered"]) / row["goal"],
        }
        for summary in policy_summaries
        for row in summary["campaigns"]
    ]
    return format_table(COLUMN_FORMATS, rows)
