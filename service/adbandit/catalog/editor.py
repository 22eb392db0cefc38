"""Computes and validates one edit of a placement. It performs no I/O."""

import time
from collections.abc import Mapping
from itertools import accumulate
from typing import Any
from zoneinfo import ZoneInfo

from adbandit.catalog.patches import Editor, Patch, describe_resource, get_own_fields
from adbandit.domain import limits
from adbandit.domain.campaign_terms import CampaignTerms
from adbandit.domain.records import (
    AdMetadata,
    AdRecord,
    PlacementRecord,
    generate_epoch,
)
from adbandit.domain.settings import AdSettings, PlacementSettings
from adbandit.domain.validation import parse_interval, validate_id
from adbandit.errors import FieldError, InvalidInputError, NotFoundError
from adbandit.policies import make_policy
from adbandit.storage.placements import Edit, Snapshot
from adbandit.storage.schema import build_counter_field

CAMPAIGN_METADATA_FIELDS = {"cpm_micros", "cpc_micros", "conversion_window_s"}
MAX_EXPLORATION_ID = 65_535  # a decision id stores it in two bytes


class PlacementEditor(Editor[PlacementRecord, AdRecord]):
    """Accumulates changes to a snapshot, which needs to hold only the ads that are edited."""

    def __init__(self, name: str, snapshot: Snapshot, *, from_file: bool = False) -> None:
        super().__init__(name, from_file)
        stored = PlacementRecord.model_validate_json(snapshot.record or '{"deleted": true}')
        self.is_new = stored.deleted
        self.was_deleted = stored.deleted and snapshot.record is not None
        self._initial_record_json = stored.model_dump_json()
        self.record = PlacementRecord(next_ad=stored.next_ad) if self.is_new else stored
        self.ads = {}
        self._stored_ad_bytes: dict[str, int] = {}
        for ad_json in snapshot.ads:
            ad = AdRecord.model_validate_json(ad_json)
            self.ads[ad.ad_id] = ad
            self._stored_ad_bytes[ad.ad_id] = len(ad_json)
        # The metadata of each earlier billing number of `ads`. The caller loads these.
        self.previous_metadata: dict[int, AdMetadata] = {}
        self._edit = Edit(snapshot.config_version, "")

    def set_settings(self, patch: Patch) -> None:
        fields = get_own_fields(patch)
        policy_errors = []
        if fields.get("policy") is not None:
            try:
                fields["policy"] = _normalize_policy(fields["policy"])
            except InvalidInputError as error:
                policy_errors.append(FieldError("policy", str(error)))
        previous_policy = PlacementSettings.model_validate(self.record.fields).policy
        settings = self._merge_patch(
            self.record, fields, PlacementSettings, None, self.is_new, policy_errors
        )
        if not _is_same_policy(previous_policy, settings.policy):
            self.record.exploration = self.record.exploration % MAX_EXPLORATION_ID + 1
            self._edit.clear = "exploration"
        for segment in settings.segments:
            if segment not in self.record.segments:
                self.record.segments.append(segment)

    def set_ad(self, ad_id: str, patch: Patch) -> None:
        subject = describe_resource(self.name, validate_id(ad_id, "ad"))
        if not isinstance(patch, Mapping):
            raise InvalidInputError(
                f"{subject}: should be an object of fields; DELETE removes an ad"
            )
        if (ad := self.ads.get(ad_id)) and ad.campaign:
            # Unchanged fields are accepted, so that a GET response remains a valid PUT body.
            if not all(item in ad.settings.model_dump().items() for item in patch.items()):
                self.require_own_ad(ad_id)
        else:
            self._set_ad(ad_id, patch, None)

    def require_own_ad(self, ad_id: str) -> None:
        if campaign := self.get_ad(ad_id).campaign:
            raise InvalidInputError(
                f'{describe_resource(self.name, ad_id)} belongs to campaign "{campaign.id}"; '
                "edit the campaign instead"
            )

    def set_campaign_ads(self, terms: CampaignTerms, fields_by_ad: Mapping[str, Patch]) -> None:
        """Replace a campaign's ads, unless they already come from a later revision."""
        revisions = {
            ad_id: ad.campaign.revision
            for ad_id, ad in self.ads.items()
            if ad.campaign and ad.campaign.id == terms.id
        }
        if max(revisions.values(), default=0) > terms.revision:
            return
        for ad_id in revisions.keys() - fields_by_ad.keys():
            self.remove_ad(ad_id, purge=False)
        for ad_id, fields in fields_by_ad.items():
            if ad_id in self.ads and ad_id not in revisions:
                raise InvalidInputError(f'placement "{self.name}" already has an ad "{ad_id}"')
            self._set_ad(ad_id, {**dict.fromkeys(AdSettings.model_fields), **fields}, terms)

    def _set_ad(self, ad_id: str, patch: Patch, campaign: CampaignTerms | None) -> None:
        is_new = ad_id not in self.ads
        if is_new:
            self.ads[ad_id] = AdRecord(ad_id=ad_id, number=self._allocate_ad_number())
            self.record.ad_count += 1
        ad = self.ads[ad_id]
        previous_json, previous_metadata = ad.model_dump_json(), _build_metadata(ad)
        ad.campaign = campaign
        settings = self._merge_patch(ad, patch, AdSettings, ad_id, is_new)
        start_time, end_time = parse_interval(settings.starts_at, settings.ends_at, self._timezone)
        if start_time >= end_time:
            field_error = FieldError("ends_at", "should come after starts_at")
            raise InvalidInputError.from_field_errors(
                [field_error], describe_resource(self.name, ad_id)
            )

        if not is_new and _get_billing_terms(_build_metadata(ad)) != _get_billing_terms(
            previous_metadata
        ):
            self.previous_metadata[previous_metadata.number] = previous_metadata
            ad.later_billing_numbers.append(self._allocate_ad_number())
        self.record.min_shares.pop(ad_id, None)
        if settings.min_share and not settings.paused:
            guarantee = [settings.min_share, settings.starts_at, settings.ends_at]
            self.record.min_shares[ad_id] = guarantee
        ad_json = ad.model_dump_json()
        if is_new or ad_json != previous_json:
            self._set_ad_bytes(ad_id, len(ad_json.encode()))
            self._edit.ads[ad_id] = ad_json
            self._write_metadata(ad, purged=False)

    def get_ad(self, ad_id: str) -> AdRecord:
        if ad_id not in self.ads:
            raise NotFoundError(f'placement "{self.name}" has no ad "{ad_id}"', "unknown_ad")
        return self.ads[ad_id]

    def remove_ad(self, ad_id: str, purge: bool) -> None:
        ad = self.get_ad(ad_id)
        self.record.ad_count -= 1
        self.record.min_shares.pop(ad_id, None)
        self._set_ad_bytes(ad_id, 0)
        self._edit.removed_ads.append(ad_id)
        self._edit.removed_counter_fields += [
            build_counter_field(ad.number, segment) for segment in range(len(self.record.segments))
        ]
        self._write_metadata(ad, purge)

    def reset_placement(self, purge: bool) -> None:
        self.record.epoch = generate_epoch()
        self._edit.clear, self._edit.purge = "learning", purge

    def delete_placement(self, purge: bool) -> None:
        self.record.deleted = True
        self._edit.clear, self._edit.purge = "placement", purge

    def build_edit(self) -> Edit | None:
        """Check the placement's limits, and return the edit, or None if it changes nothing."""
        self._check_limits()
        edit = self._edit
        edit.record = self.record.model_dump_json()
        return edit if edit.ads or edit.purge or edit.record != self._initial_record_json else None

    @property
    def _timezone(self) -> ZoneInfo:
        return ZoneInfo(self.record.fields.get("timezone", "UTC"))

    def _get_own_ads(self) -> dict[str, AdRecord]:
        return {ad_id: ad for ad_id, ad in self.ads.items() if not ad.campaign}

    def _allocate_ad_number(self) -> int:
        self.record.next_ad += 1
        return self.record.next_ad - 1

    def _set_ad_bytes(self, ad_id: str, byte_count: int) -> None:
        self.record.ad_bytes += byte_count - self._stored_ad_bytes.get(ad_id, 0)
        self._stored_ad_bytes[ad_id] = byte_count

    def _check_limits(self) -> None:
        record = self.record
        segment_count = len(record.segments) - 1
        reserved_share = self._compute_peak_min_share() + record.fields.get("holdout", 0)
        for description, amount, limit in (
            ("ads", record.ad_count, limits.MAX_ADS),
            ("bytes of ads", record.ad_bytes, limits.MAX_AD_BYTES),
            ("segments, counting those listed earlier", segment_count, limits.MAX_SEGMENTS_EVER),
            ("pairs of ad and segment", record.ad_count * segment_count, limits.MAX_COUNTER_ROWS),
            ("as the sum of holdout and min_share at one time", round(reserved_share, 9), 1),
        ):
            if amount > limit:
                raise InvalidInputError(
                    f'placement "{self.name}" would have {amount:,} {description}; '
                    f"the limit is {limit:,}"
                )

    def _compute_peak_min_share(self) -> float:
        """Return the largest sum of `min_share` over ads whose unfinished flights overlap."""
        share_deltas = []
        for share, starts_at, ends_at in self.record.min_shares.values():
            start_time, end_time = parse_interval(starts_at, ends_at, self._timezone)
            if end_time > time.time():
                share_deltas += [(start_time, share), (end_time, -share)]
        return float(max(accumulate(delta for _, delta in sorted(share_deltas)), default=0))

    def _write_metadata(self, ad: AdRecord, purged: bool) -> None:
        """Update every billing number of `ad`. The earlier ones keep their billing terms."""
        current = _build_metadata(ad, purged)
        for number in ad.billing_numbers:
            terms = _get_billing_terms(self.previous_metadata.get(number, current))
            metadata = current.model_copy(update=terms | {"number": number})
            self._edit.metadata[str(number)] = metadata.model_dump_json()


def _build_metadata(ad: AdRecord, purged: bool = False) -> AdMetadata:
    campaign = ad.campaign
    return AdMetadata(
        ad_id=ad.ad_id,
        number=ad.billing_numbers[-1],
        advertiser=ad.fields.get("advertiser"),
        url=ad.fields.get("url"),
        purged=purged,
        campaign=campaign.id if campaign else None,
        **(campaign.model_dump(include=CAMPAIGN_METADATA_FIELDS) if campaign else {}),
    )


def _get_billing_terms(metadata: AdMetadata) -> dict[str, Any]:
    """Return the fields whose change requires a new billing number."""
    return {name: getattr(metadata, name) for name in ("advertiser", "cpm_micros", "cpc_micros")}


def _normalize_policy(specification: object) -> dict[str, Any]:
    """Return the stored form of a policy: its name, and the settings that were given."""
    if not isinstance(specification, str | Mapping):
        raise InvalidInputError('should be a name, or an object such as {"name": "ucb"}')
    policy = make_policy(specification)
    policy.exploration_pulls(1)  # raises if the length of the exploration phase is undetermined
    return {"name": policy.name, **policy.model_dump(exclude_unset=True, exclude_none=True)}


def _is_same_policy(first: Patch, second: Patch) -> bool:
    """Compare effective settings, so that spelling out a default is no change."""
    return first == second or (
        first["name"] == second["name"]
        and make_policy(first).settings() == make_policy(second).settings()
    )
