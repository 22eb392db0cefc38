"""Text output: plurals, terminal tables and CSV formula escaping."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

FORMULA_START = r"^([=+\-@\t\r\n])"  # valid in both Python and DuckDB


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(formats: Mapping[str, str], rows: Iterable[Mapping[str, object]]) -> str:
    """Render one column per entry of `formats`, left-aligned if its format spec is empty.

    Rich is not used: it takes 0.5 ms per row and truncates cells to the terminal width.
    """
    lines = [list(formats)]
    lines += ([_format_cell(row.get(name), spec) for name, spec in formats.items()] for row in rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if spec else '<'}{width}}}"
        for spec, width in zip(formats.values(), widths, strict=True)
    )
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def _format_cell(value: object, spec: str) -> str:
    return "" if value is None else escape_control_characters(format(value, spec))


def escape_control_characters(text: str) -> str:
    """Keep users' text from acting as a terminal control sequence."""
    return text if text.isprintable() else ascii(text)


@lru_cache(maxsize=16_384)
def escape_formula(cell: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate `cell` as a formula."""
    return re.sub(FORMULA_START, r"'\1", cell)
