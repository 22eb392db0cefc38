"""Placements, campaigns and ads as the admin API represents them, and their entity tags."""

import hashlib
from dataclasses import dataclass
from typing import Self

import orjson
from pydantic import BaseModel

from adbandit.domain.campaigns import CampaignAdSettings, CampaignRecord, CampaignSettings
from adbandit.domain.settings import AdSettings, PlacementSettings
from adbandit.errors import PreconditionFailedError


class PlacementResource(PlacementSettings):
    placement: str
    ads: dict[str, AdSettings]


class PlacementSummary(PlacementSettings):
    placement: str
    ad_count: int


class AdResource(AdSettings):
    placement: str
    ad_id: str


class CampaignResource(CampaignSettings):
    campaign: str
    ads: dict[str, CampaignAdSettings]

    @classmethod
    def from_record(cls, record: CampaignRecord) -> Self:
        ads = {ad_id: CampaignAdSettings(**ad.fields) for ad_id, ad in record.ads.items()}
        return cls(campaign=record.id, ads=ads, **record.fields)


def compute_etag(settings: BaseModel) -> str:
    """Return the quoted entity tag of a resource's settings. A placement's exclude its ads."""
    excluded = set() if isinstance(settings, CampaignResource) else {"placement", "ad_id", "ads"}
    own_settings = settings.model_dump(mode="json", exclude=excluded)
    serialized = orjson.dumps(own_settings, option=orjson.OPT_SORT_KEYS)
    return f'"{hashlib.blake2s(serialized, digest_size=12).hexdigest()}"'


@dataclass(frozen=True)
class Precondition:
    """The values of the `If-Match` and `If-None-Match` headers (RFC 9110, section 13.1)."""

    if_match: str | None = None
    if_none_match: str | None = None

    def check(self, subject: str, current_settings: BaseModel | None) -> None:
        """Raise `PreconditionFailedError` if unmet. None stands for a missing resource."""
        if self.if_match is not None and not _matches_etag(self.if_match, current_settings):
            cause = "has been changed" if current_settings else "does not exist"
            raise PreconditionFailedError(f"If-Match failed: {subject} {cause}")
        if self.if_none_match is not None and _matches_etag(self.if_none_match, current_settings):
            raise PreconditionFailedError(f"If-None-Match failed: {subject} already exists")


UNCONDITIONAL = Precondition()


def _matches_etag(header: str, settings: BaseModel | None) -> bool:
    # A proxy that compresses a response marks its tag as weak, without changing the settings.
    etags = {etag.strip().removeprefix("W/") for etag in header.split(",")}
    return settings is not None and ("*" in etags or compute_etag(settings) in etags)
