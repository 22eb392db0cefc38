"""The sets of ads that were eligible for a log's decisions: listed in the log, or inferred."""

import weakref
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from adbandit.domain.array_types import BoolArray, FloatArray, IntArray
from adbandit.errors import InvalidInputError
from adbandit.offline.io.eligible_format import DEFINES_TAG_SQL, decode_mask, parse_definition

MAX_ADS = 1_000_000
MAX_INFERRED_CELLS = 100_000_000  # days × ads
MAX_BYTES_IN_MEMORY = 1 << 24
BLOCK_CELLS = 1 << 20  # sets × ads unpacked at once
UNDEFINED_TAG_MESSAGE = "no row lists the eligible ads of a #tag; keep whole UTC days of an export"

DEFINITIONS_SQL = f"""
    SELECT placement, eligible_set, eligible_key AS cell FROM eligible_sets
    WHERE NOT starts_with(eligible_key, '#')
    UNION ALL
    SELECT sets.placement, eligible_set, eligible FROM all_rows
    JOIN eligible_sets AS sets ON sets.eligible_key = split_part(eligible, ' ', 1)
    WHERE {DEFINES_TAG_SQL}"""


class EligibleSets:
    """A sets × ads bit matrix. It spills to disk, because every row can have its own set."""

    def __init__(self, ads: list[str], set_count: int) -> None:
        if len(ads) > MAX_ADS:
            raise InvalidInputError(f"the log has {len(ads):,} distinct ads; check `ad_column`")
        self.ads = ads  # sorted
        self.ad_indices = {ad: index for index, ad in enumerate(ads)}
        self.sizes = np.full(set_count, -1)  # -1 until the set is written
        # False for an inferred set during which an ad may have started or ended.
        self.is_stable = np.ones(set_count, bool)
        self._row_bytes = (len(ads) + 7) // 8
        self._file = SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write_mask(self, index: int, mask: BoolArray) -> None:
        self.sizes[index] = np.count_nonzero(mask)
        self._file.seek(index * self._row_bytes)
        self._file.write(np.packbits(mask).tobytes())

    def read_masks(self, start: int, count: int = 1) -> BoolArray:
        """Return up to `count` consecutive sets, shaped (sets, ads)."""
        self._file.seek(start * self._row_bytes)
        packed = np.frombuffer(self._file.read(count * self._row_bytes), np.uint8)
        return np.unpackbits(packed.reshape(-1, self._row_bytes), 1, len(self.ads)).view(bool)

    def iterate_blocks(self, set_indices: IntArray) -> Iterator[tuple[slice, IntArray, BoolArray]]:
        """Split the sorted `set_indices` into slices, each with its rows in a block of masks."""
        block_size = max(1, BLOCK_CELLS // len(self.ads))
        for start in range(0, len(self.sizes), block_size):
            part = slice(*set_indices.searchsorted([start, start + block_size]))
            yield part, set_indices[part] - start, self.read_masks(start, block_size)

    def find_indices(self, ads: list[str]) -> IntArray:
        return np.array([self.ad_indices[ad] for ad in ads], np.intp)


def load_listed_sets(
    db: DuckDBPyConnection, served_ads: dict[str, set[str]], set_counts: dict[str, int]
) -> dict[str, EligibleSets]:
    """Parse the table `eligible_sets` for each placement, which is the key of both arguments."""
    ads = {placement: set(names) for placement, names in served_ads.items()}
    ad_lists: dict[tuple[str, str], list[str]] = {}
    # A list is defined once a day, possibly by a row whose own set is not needed.
    lists_sql = rf"""
        SELECT placement, cell FROM ({DEFINITIONS_SQL}) WHERE NOT contains(cell, ' ~')
        UNION ALL SELECT placement, eligible FROM rows WHERE regexp_matches(eligible, ' ~\S* ')"""
    for placement, cell in _stream_rows(db, lists_sql):
        definition = parse_definition(cell)
        ads[placement].update(definition.ads)
        if definition.list_tag:
            ad_lists[placement, definition.list_tag] = definition.ads

    sets = {name: EligibleSets(sorted(ads[name]), set_counts[name]) for name in ads}
    list_indices = {key: sets[key[0]].find_indices(names) for key, names in ad_lists.items()}
    for placement, set_index, cell in _stream_rows(db, DEFINITIONS_SQL):
        definition, placement_sets = parse_definition(cell), sets[placement]
        mask = np.zeros(len(placement_sets.ads), bool)
        if not definition.list_tag:
            mask[placement_sets.find_indices(definition.ads)] = True
        elif (indices := list_indices.get((placement, definition.list_tag))) is not None:
            mask[indices] = decode_mask(definition.encoded_mask, len(indices))
        else:
            raise InvalidInputError(UNDEFINED_TAG_MESSAGE)
        placement_sets.write_mask(set_index, mask)
    if any((placement_sets.sizes < 0).any() for placement_sets in sets.values()):
        raise InvalidInputError(UNDEFINED_TAG_MESSAGE)
    return sets


def infer_sets(
    ads: list[str],
    cell_ads: IntArray,
    cell_days: IntArray,
    min_daily_impressions: FloatArray | None,
) -> tuple[EligibleSets, IntArray]:
    """Treat an ad as eligible from its first day to its last. Also return each day's set index.

    `min_daily_impressions` is the least that an eligible ad expects on each day, or None.
    """
    day_count = cell_days.max() + 1
    if day_count * len(ads) > MAX_INFERRED_CELLS:
        raise InvalidInputError(
            f"{len(ads):,} ads on {day_count:,} days exceed the limit of {MAX_INFERRED_CELLS:,} "
            "ad-days; check `ad_column`, or replay a shorter period"
        )
    is_served = np.zeros((day_count, len(ads)), bool)
    is_served[cell_days, cell_ads] = True
    has_started = np.logical_or.accumulate(is_served)
    has_not_ended = np.logical_or.accumulate(is_served[::-1])[::-1]
    if min_daily_impressions is not None:
        # An absence is no evidence of ineligibility if under one impression was expected.
        has_started |= min_daily_impressions @ ~has_started < 1
        has_not_ended |= min_daily_impressions @ ~has_not_ended < 1
    eligible, is_stable = has_started & has_not_ended, np.ones(day_count, bool)
    # An ad can start or end at any hour of its first or last day.
    is_stable[1:] &= ~(eligible[1:] > eligible[:-1]).any(axis=1)
    is_stable[:-1] &= ~(eligible[1:] < eligible[:-1]).any(axis=1)

    starts_set = np.append(True, ~(is_stable[1:] & is_stable[:-1]))  # stable days share a set
    sets = EligibleSets(ads, int(starts_set.sum()))
    sets.is_stable = is_stable[starts_set]
    for index, mask in enumerate(eligible[starts_set]):
        sets.write_mask(index, mask)
    return sets, starts_set.cumsum() - 1


def _stream_rows(db: DuckDBPyConnection, query: str) -> Iterator[tuple[Any, ...]]:
    return iter(db.execute(query).fetchone, None)
