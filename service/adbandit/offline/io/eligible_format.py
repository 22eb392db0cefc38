"""The text format of the `eligible` column.

    a b c                   a set of at most `MAX_INLINE_LENGTH` characters
    #TAG a b c              a longer set, which defines TAG
    #TAG ~LIST:MASK         defines TAG as a bitmask over the ad list named LIST
    #TAG ~LIST:MASK a b c   the same, and defines LIST
    #TAG                    the set that another row of the same UTC day defines

MASK is the URL-safe base64 of a raw DEFLATE stream, with the most significant bit first.
"""

import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import blake2s
from typing import NamedTuple

import numpy as np

from adbandit.domain.array_types import BoolArray
from adbandit.errors import InvalidInputError

MAX_INLINE_LENGTH = 200
MAX_DAILY_LIST_LENGTH = 1_000_000  # characters of `#TAG a b c` per day; bitmasks follow
MAX_CACHED_SETS = 200_000

# SQL for the text that identifies a row's set, and for whether the row defines a tag.
SET_KEY_SQL = "if(starts_with(eligible, '#'), split_part(eligible, ' ', 1), eligible)"
DEFINES_TAG_SQL = "starts_with(eligible, '#') AND contains(eligible, ' ')"

_DEFINITION = re.compile(r"(?:#\w+ )?(?:~(\w+):(\S*))?(.*)", re.DOTALL)
_AD_ID = re.compile(r"""[^\s,;|\[\]"']+""")  # other systems write JSON arrays or other separators


class SetDefinition(NamedTuple):
    list_tag: str | None  # None if `ads` is the set itself
    encoded_mask: str
    ads: list[str]


class EligibleSetEncoder:
    """Encodes the eligible sets of consecutive rows, in bounded memory."""

    def __init__(self, ads: list[str]) -> None:
        """`ads` is sorted, and has every ad that a set can contain."""
        self._ads = np.array(ads, object)
        self._lengths = np.array([len(ad) + 1 for ad in ads], np.int64)
        self._ad_list = " ".join(ads)
        self._list_tag = blake2s(self._ad_list.encode(), digest_size=8).hexdigest()
        self.start_day()

    def start_day(self) -> None:
        """Discard all definitions, so that each day's rows are self-contained."""
        self._defined_tags: set[str] = set()
        self._is_list_defined = False
        self._remaining_list_length = MAX_DAILY_LIST_LENGTH

    def encode_set(self, mask: BoolArray) -> tuple[str, str]:
        """Return the cell for this row, and the cell for later rows with the same set."""
        is_small = np.count_nonzero(mask) <= MAX_INLINE_LENGTH
        if is_small and self._lengths[mask].sum() - 1 <= MAX_INLINE_LENGTH:
            return (text := " ".join(self._ads[mask])), text
        packed = np.packbits(mask).tobytes()
        tag = "#" + blake2s(self._list_tag.encode() + packed, digest_size=8).hexdigest()
        if tag in self._defined_tags:
            return tag, tag
        if len(self._defined_tags) >= MAX_CACHED_SETS:
            self._defined_tags.clear()  # a repeated definition is valid
        self._defined_tags.add(tag)

        if self._remaining_list_length > 0:
            definition = " ".join(self._ads[mask])
            self._remaining_list_length -= len(definition)
        else:
            # A small window and memLevel make the compressor fast to initialize.
            compressor = zlib.compressobj(wbits=-9, memLevel=1, strategy=zlib.Z_RLE)
            encoded_mask = urlsafe_b64encode(compressor.compress(packed) + compressor.flush())
            definition = f"~{self._list_tag}:{encoded_mask.decode()}"
            if not self._is_list_defined:
                definition, self._is_list_defined = f"{definition} {self._ad_list}", True
        return f"{tag} {definition}", tag


def parse_definition(cell: str) -> SetDefinition:
    match = _DEFINITION.fullmatch(cell)
    assert match  # every group is optional
    return SetDefinition(match[1], match[2], _AD_ID.findall(match[3]))


def decode_mask(encoded_mask: str, ad_count: int) -> BoolArray:
    try:
        decompressor = zlib.decompressobj(wbits=-zlib.MAX_WBITS)
        packed = decompressor.decompress(urlsafe_b64decode(encoded_mask), ad_count // 8 + 2)
    except ValueError, zlib.error:
        packed = b""
    if len(packed) != -(-ad_count // 8):
        raise InvalidInputError(f"the eligible ads {encoded_mask!r:.60} are not a valid bitmask")
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=ad_count).view(bool)
