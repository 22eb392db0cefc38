"""Reads log entries of versions 1 and 2. `log_encoder` describes the layout."""

import struct
import zlib
from compression import zstd
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from adbandit.domain.array_types import IntArray
from adbandit.domain.context import ContextValue, FeatureRow
from adbandit.domain.decision_id import HELD_OUT_FLAG, VERSION_FLAGS, VISITOR_TAG_FLAG
from adbandit.storage.log_encoder import (
    BLOCK_HEADER,
    ENTRY_HEADER,
    EXPLORATION_BIT,
    HAS_VALUES_FLAG,
    HAS_VISITOR_TAGS_FLAG,
    HELD_OUT_BIT,
    MAX_UNCOMPRESSED_MASK_BYTES,
    VERSION_2,
    VERSION_OFFSET,
    VISITOR_TAG,
)
from adbandit.storage.schema import EventType

# Version 1 lacks the fields from `utc_offset_minutes` to `exploration_id`, which are then 0.
_BLOCK_FIELDS = [
    ("version", "u1"),
    ("writer_id", "u8"),
    ("sequence_number", "u4"),
    ("time", "f8"),
    ("reward_deadline", "u4"),
    ("epoch", "u4"),
    ("utc_offset_minutes", "i2"),
    ("holdout", "u2"),
    ("exploration_id", "u2"),
    ("segment", "u1"),
    ("eligible_set", "u4"),  # an index into `DecodedDecisions.eligible_sets`
]
_DECISION_FIELDS = [("billing_number", "u4"), ("probability", "f8"), ("held_out", "?")]
# `value` is NaN in version 1. `visitor_tag` holds the bytes of a VISITOR_TAG.
DECISION = np.dtype([*_BLOCK_FIELDS, *_DECISION_FIELDS, ("value", "f8"), ("visitor_tag", "<u4")])
EVENT = np.dtype([("writer_id", "<u8"), ("sequence_number", "<u4"), ("reward", "<f8")])
TYPED_EVENT = np.dtype([*EVENT.descr, ("type", "u1")])

_V1_ENTRY_HEADER = struct.Struct("<6sIdII")  # writer_id, sequence number, time, deadline, epoch
_V1_BLOCK_HEADER = struct.Struct("<BHH")  # segment, decision count, size of the eligible ads
_UNIT_VALUE, _UNKNOWN_VALUE = struct.pack("<d", 1), struct.pack("<d", np.nan)
_FEATURE_ROWS = TypeAdapter(tuple[list[str], list[list[ContextValue | None]]])


class EligibleSet(NamedTuple):
    """A packed set of billing numbers. Equal sets under one config compare equal."""

    packed_numbers: bytes
    mask: bytes  # a bit for each of the numbers; empty if all are eligible

    def unpack(self) -> IntArray:
        numbers = unpack_billing_numbers(self.packed_numbers)
        if not self.mask:
            return numbers
        bits = np.unpackbits(np.frombuffer(self.mask, np.uint8), count=len(numbers))
        return numbers[bits.view(bool)]


class FeatureTable(NamedTuple):
    """The feature values of consecutive decisions."""

    first_decision: int  # an index into `DecodedDecisions.decisions`
    features: list[str]
    rows: list[FeatureRow]


class DecodedDecisions(NamedTuple):
    decisions: NDArray[np.void]  # of DECISION
    eligible_sets: list[EligibleSet]  # may repeat; empty unless `with_eligible_sets`
    feature_tables: list[FeatureTable]


@lru_cache(maxsize=16)
def unpack_billing_numbers(packed_numbers: bytes) -> IntArray:
    deltas = np.frombuffer(zlib.decompress(packed_numbers, wbits=-9), "<u4")
    return deltas.cumsum(dtype=np.uint32).astype(np.intp)


def decode_events(packed_events: bytes) -> NDArray[np.void]:
    """Return an array of TYPED_EVENT."""
    raw = np.frombuffer(packed_events, EVENT)
    events = np.empty(len(raw), TYPED_EVENT)
    events["sequence_number"], events["reward"] = raw["sequence_number"], raw["reward"]
    stored_types, events["writer_id"] = divmod(raw["writer_id"], 1 << 48)
    v1_types = np.where(raw["reward"] == 0, EventType.VIEW, EventType.REWARD)
    events["type"] = np.where(stored_types == 0, v1_types, stored_types)
    return events


def build_id_fields(decision: Any, ad_id_checksum: int) -> tuple[tuple[Any, ...], bytes]:
    """Return the `fields` and visitor tag for `DecisionIdSigner.sign` from a version 2 DECISION."""
    _, writer_id, number, time, deadline, epoch, offset, holdout, exploration_id, *rest = decision
    segment, _, billing_number, _, is_held_out, _, packed_tag = rest
    [tag] = VISITOR_TAG.unpack(packed_tag.to_bytes(VISITOR_TAG.size, "little"))
    flags = VERSION_FLAGS | (HELD_OUT_FLAG if is_held_out else 0) | (VISITOR_TAG_FLAG if tag else 0)
    common = writer_id.to_bytes(6, "little"), epoch, int(time), offset, deadline, holdout
    return (*common, number, billing_number, ad_id_checksum, segment, flags, exploration_id), tag


def decode_decisions(entries: list[bytes], with_eligible_sets: bool = True) -> DecodedDecisions:
    decoder = _Decoder(with_eligible_sets)
    for entry in filter(None, entries):
        if entry[VERSION_OFFSET] == VERSION_2:
            decoder.read_v2_entry(entry)
        else:
            decoder.read_v1_entry(entry)
    return decoder.build_result()


class _Decoder:
    """Collects byte slices for one NumPy call, since light traffic has an entry per decision."""

    def __init__(self, with_eligible_sets: bool) -> None:
        self._with_eligible_sets = with_eligible_sets
        self._blocks: list[tuple[float, ...]] = []
        self._block_sizes: list[int] = []
        self._has_mask_per_decision: list[bool] = []
        self._ads, self._probabilities, self._values = bytearray(), bytearray(), bytearray()
        self._visitor_tags = bytearray()  # may end before the last decisions, which have none
        self._eligible_sets: list[EligibleSet] = []
        self._feature_tables: list[FeatureTable] = []

    def read_v1_entry(self, entry: bytes) -> None:
        writer_id, number, *times_and_epoch = _V1_ENTRY_HEADER.unpack_from(entry)
        offset, writer = _V1_ENTRY_HEADER.size, int.from_bytes(writer_id, "little")
        while offset < len(entry):
            segment, count, numbers_size = _V1_BLOCK_HEADER.unpack_from(entry, offset)
            offset += _V1_BLOCK_HEADER.size + numbers_size
            fields = 1, writer, number, *times_and_epoch, 0, 0, 0, segment
            eligible_sets = [EligibleSet(entry[offset - numbers_size : offset], b"")]
            offset = self._read_block(entry, offset, count, fields, eligible_sets)
            self._values += _UNKNOWN_VALUE * count
            number += count

    def read_v2_entry(self, entry: bytes) -> None:
        writer_id, utc_offset, flags, _, number, *header = ENTRY_HEADER.unpack_from(entry)
        time, deadline, epoch, holdout, exploration_id, block_count, numbers_size = header
        offset, writer = ENTRY_HEADER.size + numbers_size, int.from_bytes(writer_id, "little")
        packed_numbers, first_decision = entry[ENTRY_HEADER.size : offset], len(self._ads) // 4
        for _ in range(block_count):
            segment, count, mask_count, masks_size = BLOCK_HEADER.unpack_from(entry, offset)
            offset += BLOCK_HEADER.size + masks_size
            masks = entry[offset - masks_size : offset]
            eligible_sets = self._split_masks(packed_numbers, masks, mask_count)
            fields = 2, writer, number, time, deadline, epoch, utc_offset, holdout, exploration_id
            offset = self._read_block(entry, offset, count, (*fields, segment), eligible_sets)
            if flags & HAS_VALUES_FLAG:
                self._values += entry[offset : offset + 8 * count]
                offset += 8 * count
            else:
                self._values += _UNIT_VALUE * count
            number += count
        if flags & HAS_VISITOR_TAGS_FLAG:
            size = (len(self._ads) // 4 - first_decision) * VISITOR_TAG.size
            self._visitor_tags.resize(first_decision * VISITOR_TAG.size)
            self._visitor_tags += entry[offset : offset + size]
            offset += size
        if offset < len(entry):
            features, rows = _FEATURE_ROWS.validate_json(zstd.decompress(entry[offset:]))
            self._feature_tables.append(FeatureTable(first_decision, features, [*rows]))

    def _split_masks(self, packed_numbers: bytes, masks: bytes, count: int) -> list[EligibleSet]:
        if not self._with_eligible_sets:
            return []
        if not count:
            return [EligibleSet(packed_numbers, b"")]
        size = -(-len(unpack_billing_numbers(packed_numbers)) // 8)
        if size * count > MAX_UNCOMPRESSED_MASK_BYTES:
            masks = zstd.decompress(masks)
        return [EligibleSet(packed_numbers, masks[i * size : (i + 1) * size]) for i in range(count)]

    def _read_block(
        self,
        entry: bytes,
        offset: int,
        count: int,
        fields: tuple[Any, ...],
        sets: list[EligibleSet],
    ) -> int:
        """Read the billing numbers and probabilities at `offset`, and return the next offset."""
        self._blocks.append((*fields, len(self._eligible_sets), 0, 0, 0, 0, 0))
        self._block_sizes.append(count)
        self._has_mask_per_decision.append(len(sets) > 1)
        self._eligible_sets += sets
        self._ads += entry[offset : offset + 4 * count]
        self._probabilities += entry[offset + 4 * count : offset + 12 * count]
        return offset + 12 * count

    def build_result(self) -> DecodedDecisions:
        sizes = np.array(self._block_sizes, np.intp)
        decisions = np.array(self._blocks, DECISION).repeat(sizes)
        starts = (sizes.cumsum() - sizes).repeat(sizes)
        index_in_block = (np.arange(len(decisions)) - starts).astype(np.uint32)
        decisions["sequence_number"] += index_in_block
        has_own_mask = np.array(self._has_mask_per_decision, bool).repeat(sizes)
        decisions["eligible_set"] += index_in_block * has_own_mask
        ads = np.frombuffer(self._ads, "<u4")
        decisions["billing_number"] = ads % EXPLORATION_BIT
        decisions["held_out"] = ads >= HELD_OUT_BIT
        decisions["exploration_id"] *= (ads & EXPLORATION_BIT) > 0
        decisions["probability"] = np.frombuffer(self._probabilities, "<f8")
        decisions["value"] = np.frombuffer(self._values, "<f8")
        tags = np.frombuffer(self._visitor_tags, "<u4")
        decisions["visitor_tag"][: len(tags)] = tags
        return DecodedDecisions(decisions, self._eligible_sets, self._feature_tables)
