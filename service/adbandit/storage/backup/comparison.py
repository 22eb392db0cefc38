"""Detects that a new backup lacks data which the file that it would replace holds."""

import math
from pathlib import Path
from typing import NamedTuple

import orjson

from adbandit.errors import InvalidInputError
from adbandit.storage.backup.file_format import detect_corruption, read_header, read_snapshots
from adbandit.storage.keys import PlacementKeys


class PlacementHistory(NamedTuple):
    """Figures that neither serving, a reset nor a deletion reverses; only a purge or data loss."""

    impression_count: int
    click_count: int
    next_ad_number: int
    first_day: float  # of the daily rollups; infinite if there are none


def find_data_loss(previous_path: Path, new_path: Path) -> str | None:
    """Describe what replacing `previous_path` with `new_path` would lose, if anything."""
    try:
        with detect_corruption(previous_path):
            previous_histories = _read_histories(previous_path)
    except InvalidInputError as error:
        return f"it cannot be compared with the store, because {error}"
    new_histories = _read_histories(new_path)
    for name, previous in previous_histories.items():
        new = new_histories.get(name)
        if new is None:
            return f'it holds placement "{name}", which the store lacks'
        for noun, previous_count, new_count in (
            ("impressions", previous.impression_count, new.impression_count),
            ("clicks", previous.click_count, new.click_count),
        ):
            if previous_count > new_count:
                return (
                    f'it holds more {noun} of placement "{name}" than the store '
                    f"({previous_count:,} against {new_count:,})"
                )
        if previous.next_ad_number > new.next_ad_number:
            return f'it holds ads of placement "{name}" that the store has never had'
        if previous.first_day < new.first_day:
            return f'it holds daily totals of placement "{name}" that the store lacks'
    has_traffic = any(history.impression_count for history in previous_histories.values())
    secrets = {
        identity and identity.secret
        for identity in (read_header(previous_path).identity, read_header(new_path).identity)
    }
    if has_traffic and len(secrets) > 1:
        return "it holds the traffic of a store with a different signing secret"
    return None


def _read_histories(path: Path) -> dict[str, PlacementHistory]:
    keys_by_name = {name: PlacementKeys(name) for name in read_header(path).placements}
    selected_keys = {key for keys in keys_by_name.values() for key in (keys.state, keys.days)}
    contents = {
        snapshot.key: dict(zip(snapshot.values[::2], snapshot.values[1::2], strict=True))
        for snapshot in read_snapshots(path, selected_keys)
    }
    return {
        name: PlacementHistory(
            impression_count=int(state.get(b"served", 0)),
            click_count=int(state.get(b"clicked", 0)),
            next_ad_number=orjson.loads(state[b"record"])["next_ad"],
            first_day=min(map(int, contents.get(keys.days, ())), default=math.inf),
        )
        for name, keys in keys_by_name.items()
        if (state := contents.get(keys.state))
    }
