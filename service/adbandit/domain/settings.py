"""The settings of a placement and of an ad."""

from functools import cached_property
from typing import Annotated, Any, Self

import orjson
from pydantic import Field, JsonValue, model_validator

from adbandit.domain.click_limit import ClickLimit, OptionalClickLimit
from adbandit.domain.context import FeatureNames
from adbandit.domain.eligibility.registry import RULE_SETTINGS
from adbandit.domain.limits import (
    MAX_CONVERSION_WINDOW_S,
    MAX_CREATIVE_BYTES,
    MAX_DATA_DEPTH,
    MAX_FEATURES,
    MAX_SEGMENTS,
)
from adbandit.domain.validation import Id, Origin, Share, StrictModel, TimezoneName, Url

DEFAULT_POLICY = "auto"

ConversionWindow = Annotated[float, Field(gt=0, le=MAX_CONVERSION_WINDOW_S)]


class Creative(StrictModel):
    """What a page needs to render an ad."""

    url: Url | None = None
    title: str | None = None
    text: str | None = None
    image: Url | None = None
    data: dict[str, JsonValue] | None = None

    @cached_property
    def creative(self) -> bytes:
        """The fields that are set, as JSON."""
        fields = {name: getattr(self, name) for name in Creative.model_fields}
        return orjson.dumps({name: value for name, value in fields.items() if value is not None})

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if _measure_depth(self.data) > MAX_DATA_DEPTH:
            raise ValueError(f"data is nested more than {MAX_DATA_DEPTH} deep")
        try:
            byte_count = len(self.creative)
        except orjson.JSONEncodeError as error:
            raise ValueError(f"data cannot be sent as JSON: {error}") from None
        if byte_count > MAX_CREATIVE_BYTES:
            raise ValueError(
                f"url, title, text, image and data take {byte_count:,} bytes; "
                f"the limit is {MAX_CREATIVE_BYTES:,}"
            )
        return self


class Prior(StrictModel):
    """Counts from elsewhere that warm-start the policy. They never appear in reports."""

    impressions: Annotated[int, Field(ge=1, le=10**12)]
    clicks: Annotated[int, Field(ge=0)]

    @model_validator(mode="after")
    def _validate_clicks(self) -> Self:
        if self.clicks > self.impressions:
            raise ValueError(f"clicks ({self.clicks}) exceeds impressions ({self.impressions})")
        return self


class AdSettings(*reversed(RULE_SETTINGS), Creative):  # type: ignore[misc]
    """An ad's creative, its price and share, and the settings of every eligibility rule."""

    advertiser: Annotated[str, Field(max_length=200)] | None = None
    value: Annotated[float, Field(ge=1e-9, le=1e9)] | None = Field(
        None, description="The price of a click. An ad without one ranks as 1 and earns nothing."
    )
    min_share: Share = 0.0
    prior: Prior | None = None


class PlacementSettings(StrictModel):
    # The policy class that it names validates it.
    policy: Any = Field({"name": DEFAULT_POLICY}, examples=["ucb", {"name": "etc", "pulls": 500}])
    reward_window_s: Annotated[float, Field(gt=0, le=30 * 86_400)] = 86_400
    timezone: TimezoneName = "UTC"
    origins: Annotated[list[Origin], Field(max_length=1000)] = Field([])
    segments: Annotated[list[Id], Field(max_length=MAX_SEGMENTS)] = Field([])
    features: Annotated[FeatureNames, Field(max_length=MAX_FEATURES)] = Field([])
    holdout: Share = 0.0
    click_limit: OptionalClickLimit = ClickLimit()
    conversion_window_s: ConversionWindow = 30 * 86_400


def _measure_depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_measure_depth, value), default=0) if isinstance(value, list) else 0
