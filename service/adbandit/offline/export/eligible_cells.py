"""Holds eligible sets on disk while the decisions are sorted, and then formats them."""

import io
import struct
from typing import BinaryIO

import numpy as np

from adbandit.domain.array_types import BoolArray
from adbandit.offline.io.eligible_format import EligibleSetEncoder
from adbandit.storage.log_decoder import EligibleSet

MAX_CACHED_BLOBS = 4096
MAX_CACHED_CELLS = 65_536

_LENGTH = struct.Struct("<I")


class BlobStore:
    """An append-only file of byte strings, addressed by offset. Recent duplicates are shared."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._recent_offsets: dict[bytes, int] = {}

    def append_blob(self, blob: bytes) -> int:
        if (offset := self._recent_offsets.get(blob)) is None:
            if len(self._recent_offsets) >= MAX_CACHED_BLOBS:
                self._recent_offsets.clear()
            offset = self._recent_offsets[blob] = self._file.seek(0, io.SEEK_END)
            self._file.write(_LENGTH.pack(len(blob)) + blob)
        return offset

    def read_blob(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(*_LENGTH.unpack(self._file.read(_LENGTH.size)))


class EligibleCellFormatter:
    """Produces the `eligible` cell of each row, in the order of the output file."""

    def __init__(self, blobs: BlobStore, ad_ids: dict[int, str]) -> None:
        """`ad_ids` is keyed by billing number, of which an ad can have several."""
        self._blobs, self._ads = blobs, sorted(set(ad_ids.values()))
        self._encoder = EligibleSetEncoder(self._ads)
        indices = {ad: index for index, ad in enumerate(self._ads)}
        self._index_by_number = np.zeros(max(ad_ids, default=0) + 1, np.intp)
        self._index_by_number[list(ad_ids)] = [indices[ad] for ad in ad_ids.values()]
        self._day: int | None = None
        self._cells: dict[tuple[int, int], str] = {}

    def format_cell(self, day: int, numbers_offset: int, mask_offset: int) -> str:
        """The offsets address the two fields of an `EligibleSet` in the blob store."""
        if day != self._day:
            self._day, self._cells = day, {}
            self._encoder.start_day()
        if (cell := self._cells.get(key := (numbers_offset, mask_offset))) is None:
            if len(self._cells) >= MAX_CACHED_CELLS:
                self._cells.clear()
            cell, self._cells[key] = self._encoder.encode_set(self._read_mask(key))
        return cell

    def _read_mask(self, offsets: tuple[int, int]) -> BoolArray:
        billing_numbers = EligibleSet(*map(self._blobs.read_blob, offsets)).unpack()
        mask = np.zeros(len(self._ads), bool)
        mask[self._index_by_number[billing_numbers]] = True
        return mask
