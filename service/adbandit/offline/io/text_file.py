"""Line-level access to CSV and JSON Lines files, to locate headers and invalid rows."""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from adbandit.errors import InvalidInputError
from adbandit.offline.io.formats import get_compression

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 100
MAX_LINE_BYTES = 2_000_000  # DuckDB's default `max_line_size`

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))  # for long `eligible` lists


class CsvHeader(NamedTuple):
    delimiter: str
    line_number: int
    titles: list[str]


def normalize_column_name(name: str) -> str:
    """Map `Ad ID`, `adId` and `ad_id` to the same string."""
    return re.sub(r"[\W_]", "", name).casefold()


def open_text(path: Path) -> io.TextIOWrapper:
    """Open Unicode text, such as UTF-8 or the UTF-16 of Google Ads, with universal newlines."""
    stream: Any = gzip.open(path) if get_compression(path) == "gzip" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))


def read_csv_records(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each record."""
    with open_text(path) as file:
        reader = csv.reader(file, delimiter=delimiter)
        for cells in reader:
            yield reader.line_num, cells


def find_csv_header(path: Path, known_names: Collection[str]) -> CsvHeader:
    """Return the early record with the most `known_names`, or else the first of typical width.

    DuckDB's sniffer is not used: it silently skips all rows up to an early invalid one.
    """
    normalized_names = set(map(normalize_column_name, known_names))
    candidates = []
    for delimiter in DELIMITERS:
        records = list(islice(read_csv_records(path, delimiter), HEADER_SEARCH_ROWS))
        width_counts = Counter(len(cells) for _, cells in records if cells)
        for line_number, cells in records:
            titles = [cell.strip() for cell in cells]
            if non_blank := list(filter(None, titles)):
                known_count = len(set(map(normalize_column_name, non_blank)) & normalized_names)
                has_modal_width = width_counts[len(cells)] == max(width_counts.values())
                is_filled = len(non_blank) >= max(2, len(cells) - 1)
                rank = known_count, has_modal_width and is_filled, -line_number, len(cells)
                candidates.append((rank, CsvHeader(delimiter, line_number, titles)))
    if not candidates:
        raise InvalidInputError(f"{path} is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def find_csv_line_number(path: Path, header: CsvHeader, row_index: int) -> int | None:
    """Return the line of the data row at `row_index`, not counting lines of only whitespace."""
    line_numbers = (
        line_number
        for line_number, cells in read_csv_records(path, header.delimiter)
        if line_number > header.line_number and len(cells) >= len(header.titles)
    )
    return next(islice(line_numbers, row_index, None), None)


def find_invalid_json_line(path: Path) -> int | None:
    """Return the number of the first invalid line. DuckDB's number omits empty lines."""
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.startswith("["):  # one JSON array, whose rows may span lines
                return None
            try:
                json.loads(line.strip() or "null")
            except ValueError:
                return line_number
    return None
