"""What edits of placements and of campaigns share: patches, change lists and retries."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from adbandit.domain import limits
from adbandit.domain.records import PatchableRecord
from adbandit.errors import FieldError, InvalidInputError, OverloadedError, build_field_errors
from adbandit.storage.campaigns import CAMPAIGN_TAG_PREFIX

type Patch = Mapping[str, Any]  # an omitted field keeps its value, and None restores its default

MAX_EDIT_ATTEMPTS = 40
INITIAL_BACKOFF_S, MAX_BACKOFF_S = 0.002, 0.064


class Change(NamedTuple):
    """The field names appear in the output of `adbandit apply --json`."""

    ad_id: str | None  # None for the placement's or campaign's own settings
    created: bool
    fields: dict[str, tuple[Any, Any]]  # the old and the new value; None stands for the default


class Editor[Record: PatchableRecord, Ad: PatchableRecord](ABC):
    """Accumulates changes to a record and its ads.

    `name` is a placement's name, or `campaign:ID`. With `from_file`, a patch also removes the
    fields that an earlier ads file set and it omits.
    """

    record: Record
    ads: dict[str, Ad]
    is_new: bool
    was_deleted: bool

    def __init__(self, name: str, from_file: bool) -> None:
        self.name = name
        self.changes: list[Change] = []
        self._from_file = from_file

    @abstractmethod
    def set_settings(self, patch: Patch) -> None: ...

    @abstractmethod
    def set_ad(self, ad_id: str, patch: Patch) -> None: ...

    @abstractmethod
    def build_edit(self) -> object:
        """Check the limits, and return what to save, or None if nothing has changed."""

    def apply_patch(self, patch: Patch) -> None:
        """Apply the record's own settings, and then the ads under `patch["ads"]`."""
        self.set_settings(patch)
        for ad_id, ad_patch in get_ad_patches(self.name, patch).items():
            self.set_ad(ad_id, ad_patch)

    def pause_unlisted_ads(self, listed_ads: Mapping[str, Any]) -> None:
        """The pause is attributed to the file, so listing the ad again resumes it."""
        for ad_id, ad in self._get_own_ads().items():
            if ad_id not in listed_ads and not ad.fields.get("paused"):
                self.set_ad(ad_id, get_file_fields(ad) | {"paused": True})

    def _get_own_ads(self) -> dict[str, Ad]:
        return self.ads

    def _merge_patch[Settings: BaseModel](
        self,
        record: PatchableRecord,
        patch: Patch,
        model: type[Settings],
        ad_id: str | None,
        created: bool,
        earlier_errors: Sequence[FieldError] = (),
    ) -> Settings:
        """Validate the patched fields, store them in `record`, and append to `changes`."""
        cleared_fields = dict.fromkeys(record.from_file if self._from_file else ())
        merged_fields = {
            name: value
            for name, value in {**record.fields, **cleared_fields, **patch}.items()
            if value is not None or name not in model.model_fields  # unknown names must be reported
        }
        field_errors = list(earlier_errors)
        try:
            settings = model.model_validate(merged_fields)
        except ValidationError as error:
            field_errors += build_field_errors(error.errors(include_url=False))
        if field_errors:
            subject = describe_resource(self.name, ad_id)
            raise InvalidInputError.from_field_errors(field_errors, subject)

        old_fields, new_fields = record.fields, settings.model_dump(exclude_unset=True)
        differences = {
            name: (old_fields.get(name), new_fields.get(name))
            for name in old_fields | new_fields
            if old_fields.get(name) != new_fields.get(name)
        }
        if differences or created:
            self.changes.append(Change(ad_id, created, differences))
        file_field_names = patch.keys() if self._from_file else set(record.from_file) - patch.keys()
        record.fields = new_fields
        record.from_file = sorted(file_field_names & new_fields.keys())
        return settings


type AnyEditor = Editor[Any, Any]


async def retry_edit[Result](
    subject: str, try_edit: Callable[[], Awaitable[Result | None]]
) -> Result:
    """Call `try_edit` again, with exponential backoff, while it returns None for a conflict."""
    for attempt in range(MAX_EDIT_ATTEMPTS):
        if (result := await try_edit()) is not None:
            return result
        await asyncio.sleep(random.uniform(0, min(INITIAL_BACKOFF_S * 2**attempt, MAX_BACKOFF_S)))
    raise OverloadedError(f"too many concurrent edits of {subject}")


def split_resource_name(name: str) -> tuple[Literal["placement", "campaign"], str]:
    identifier = name.removeprefix(CAMPAIGN_TAG_PREFIX)
    return "placement" if identifier == name else "campaign", identifier


def describe_resource(name: str, ad_id: str | None = None) -> str:
    kind, identifier = split_resource_name(name)
    owner = f'{kind} "{identifier}"'
    return f'{owner}, ad "{ad_id}"' if ad_id else owner


def get_own_fields(patch: Patch) -> dict[str, Any]:
    return {name: value for name, value in patch.items() if name != "ads"}


def get_file_fields(record: PatchableRecord) -> dict[str, Any]:
    """Return the fields that an ads file set and that have not been edited since."""
    return {name: record.fields[name] for name in record.from_file}


def get_ad_patches(name: str, patch: Patch) -> Mapping[str, Patch]:
    subject = describe_resource(name)
    ad_patches = patch.get("ads", {})
    if not isinstance(ad_patches, Mapping):
        raise InvalidInputError(f"{subject}: ads should map each ad's id to its fields")
    if len(ad_patches) > limits.MAX_ADS:
        raise InvalidInputError(
            f"{subject} lists {len(ad_patches):,} ads; the limit is {limits.MAX_ADS:,}"
        )
    return ad_patches


def remove_identifiers(patch: Patch, **identifiers: str) -> Patch:
    """Drop the identifiers that a GET response includes, so that it is a valid PUT body."""
    return {
        name: value for name, value in patch.items() if (name, value) not in identifiers.items()
    }
