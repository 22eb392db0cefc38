"""Reduces an ads file to what has changed in it since it was last applied.

`serve --ads` applies only that, so a restart neither reverts edits made through the API nor
recreates deleted ads, whose caps would start again from zero.
"""

import hashlib
import json
from collections.abc import Mapping, Set
from typing import Any

from adbandit.catalog.patches import (
    AnyEditor,
    Patch,
    describe_resource,
    get_ad_patches,
    get_file_fields,
    get_own_fields,
)
from adbandit.domain.records import PatchableRecord
from adbandit.storage.applied_files import FileDigests

PLACEMENT_ENTRY = ""  # the key of the placement's own settings in `FileDigests`


def compute_file_digests(patch: Patch) -> FileDigests:
    entries = {PLACEMENT_ENTRY: get_own_fields(patch), **patch.get("ads", {})}
    return {
        entry: {name: _hash_value(value) for name, value in fields.items()}
        for entry, fields in entries.items()
    }


class FileChangeFilter:
    """Filters one placement's or campaign's table in an ads file.

    `previous_digests` is None if no file of this name has been applied. Then nothing is removed,
    and values that were set through the API are kept. `known_ad_ids` are the ads that count as
    deleted, not as new, if the placement lacks them.
    """

    def __init__(self, previous_digests: FileDigests | None, known_ad_ids: Set[str]) -> None:
        self._previous_digests = previous_digests
        self._known_ad_ids = known_ad_ids
        self.warnings: list[str] = []

    def select_changes(self, editor: AnyEditor, patch: Patch) -> Patch | None:
        """Return the patch to apply, or None if the placement has been deleted."""
        self.warnings = []
        if editor.is_new:
            if editor.was_deleted or self._previous_digests is not None:
                self._warn_deleted(editor.name, None)
                return None
            return patch
        ad_patches = {}
        for ad_id, fields in get_ad_patches(editor.name, patch).items():
            ad = editor.ads.get(ad_id)
            if not isinstance(fields, Mapping) or not (ad or ad_id in self._known_ad_ids):
                ad_patches[ad_id] = fields  # invalid, which the editor reports, or new
            elif ad:
                ad_patches[ad_id] = self._select_fields(editor.name, ad_id, ad, fields)
            else:
                self._warn_deleted(editor.name, ad_id)
        own_fields = self._select_fields(
            editor.name, PLACEMENT_ENTRY, editor.record, get_own_fields(patch)
        )
        return own_fields | {"ads": ad_patches}

    def _select_fields(
        self, placement: str, entry: str, record: PatchableRecord, fields: Patch
    ) -> dict[str, Any]:
        """The result repeats the fields to keep, since the editor removes any that it omits."""
        kept_fields = get_file_fields(record)
        if self._previous_digests is None:
            api_fields = (fields.keys() & record.fields.keys()) - kept_fields.keys()
            conflicts = sorted(name for name in api_fields if fields[name] != record.fields[name])
            if conflicts:
                self.warnings.append(
                    f"{describe_resource(placement, entry)} keeps the {', '.join(conflicts)} set "
                    "through the API; `adbandit apply` overrides it"
                )
            return kept_fields | {name: fields[name] for name in fields if name not in api_fields}
        # An ad that is listed again loses the pause that pruning gave it.
        digests = self._previous_digests.get(entry, {"paused": ""})
        for removed_name in digests.keys() - fields.keys():
            kept_fields.pop(removed_name, None)
        return kept_fields | {
            name: value for name, value in fields.items() if _hash_value(value) != digests.get(name)
        }

    def _warn_deleted(self, placement: str, ad_id: str | None) -> None:
        self.warnings.append(
            f"{describe_resource(placement, ad_id)} is in the ads file but has been deleted; "
            "`adbandit apply` creates it again"
        )


def _hash_value(value: object) -> str:
    # A TOML date or time has the same digest as its text, which is how `apply --url` sends it.
    serialized = json.dumps(value, sort_keys=True, default=lambda time: time.isoformat())
    return hashlib.blake2s(serialized.encode(), digest_size=8).hexdigest()
