"""File formats, determined by the suffix of a file name."""

from pathlib import Path
from typing import Literal

from adbandit.errors import InvalidInputError

TABLE_SUFFIXES = (".csv", ".csv.gz", ".jsonl", ".jsonl.gz", ".ndjson", ".parquet")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def validate_output_path(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Call before a long computation, so that an invalid `path` fails early."""
    if path and not path.name.lower().endswith(suffixes):
        raise InvalidInputError(f"{path}: the name must end in one of {', '.join(suffixes)}")
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise InvalidInputError(f"{path}: the path must name a file in an existing directory")


def get_table_format(path: Path) -> Literal["csv", "json", "parquet"]:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((".parquet", ".pq")):
        return "parquet"
    return "json" if name.endswith((".jsonl", ".ndjson", ".json")) else "csv"


def get_compression(path: Path) -> Literal["gzip", "uncompressed"]:
    return "gzip" if path.suffix.lower() == ".gz" else "uncompressed"
