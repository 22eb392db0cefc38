"""Response bodies, as OpenAPI describes them.

For speed, their handlers return plain dictionaries, which the tests check against these models.
Placements and ads are in `catalog/resources.py`, and reports in `routes/reports.py`.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class FieldError(BaseModel):
    field: str = Field(description="A dotted path. Empty for the input as a whole.")
    message: str


class Error(BaseModel):
    code: str
    detail: str
    errors: list[FieldError] = Field([], description="Present with status 422.")


class HealthStatus(BaseModel):
    status: Literal["ok"]


# Serving


class Choice(BaseModel):
    decision_id: str | None
    placement: str
    ad_id: str | None
    campaign: str | None = None
    probability: float | None = Field(None, description="The propensity of the selected ad.")
    creative: dict[str, Any] | None = None
    click_url: str | None = Field(None, description="Present if the ad has a `url`.")
    view_url: str | None = None
    reason: str | None = Field(None, description="Why there is no ad, such as `no_eligible_ad`.")
    code: str | None = Field(None, description="In a batch, the error of a failed placement.")
    detail: str | None = None


class Choices(BaseModel):
    decisions: list[Choice]


class FeedbackStatus(BaseModel):
    status: Literal["recorded", "duplicate", "ignored"]


# Statistics and explanations


class EventCounts(BaseModel):
    impressions: int
    views: int
    clicks: int


class AdStatistics(EventCounts):
    """A policy adds its own values, such as `index` and `bonus`."""

    model_config = ConfigDict(extra="allow")

    ad_id: str
    reward: float
    mean: float
    interval: tuple[float, float]
    share: float
    recent_share: float | None
    targeted: bool | None = None
    campaign: str | None = None
    paused: bool | None = None
    reason: str | None = None
    needs_user: bool | None = None
    conversions: int | None = None
    conversion_value: float | None = None


class Lift(BaseModel):
    method: Literal["holdout", "model"]
    extra_value: float
    interval: tuple[float, float]
    relative: float | None
    extra_clicks: float | None
    clicks_interval: tuple[float, float] | None
    policy_impressions: int
    holdout_impressions: int


class SegmentStatistics(EventCounts):
    ads: list[AdStatistics]
    winner: str | None
    lift: Lift | None
    phase: Literal["explore", "commit"] | None = None
    pulls: int | None = None
    committed: str | None = None


class FeatureValueStatistics(BaseModel):
    value: str
    share: float
    ad_id: str | None = Field(description="The leading ad for this value.")
    estimate: float | None = Field(description="The estimated CTR of that ad.")


class FeatureStatistics(BaseModel):
    feature: str
    gain: float
    values: list[FeatureValueStatistics]


class LogStatus(BaseModel):
    bytes: int
    since: float | None
    trimmed: bool


class PlacementStatistics(SegmentStatistics):
    placement: str
    policy: dict[str, Any]
    revision: str
    audiences_differ: bool
    conversions: int
    conversion_value: float
    features: list[FeatureStatistics]
    segments: dict[str, SegmentStatistics]
    ignored: dict[str, int]
    log: LogStatus


class AdExplanation(BaseModel):
    ad_id: str
    eligible: bool
    probability: float
    reason: str | None


class Explanation(BaseModel):
    placement: str
    policy: dict[str, Any]
    segment: str | None
    ads: list[AdExplanation]
