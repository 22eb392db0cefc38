"""The backup file: gzipped JSON Lines, independent of any server's RDB version.

The first line is a `BackupHeader`. Each other line is a `KeySnapshot`, which replaces any earlier
snapshot of its key; the lines of a stream accumulate. Values are bytes, encoded as Latin-1.
"""

import gzip
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import orjson
from pydantic import BaseModel, Field, TypeAdapter

from adbandit.errors import InvalidInputError
from adbandit.storage.credentials import StoreCredentials
from adbandit.storage.store_metadata import check_format

PLACEMENT_NAME_PATTERN = r"[A-Za-z0-9._-]{1,64}"
KEY_PATTERN = rf"^adbandit:\{{(campaign:|user:)?{PLACEMENT_NAME_PATTERN}\}}:[a-z0-9_:-]+$"
VALUES_PER_ELEMENT = {"none": 1, "string": 1, "hash": 2, "zset": 2, "stream": 3}
FILE_SIGNATURE = b'{"adbandit_backup":'
DECOMPRESSION_ERRORS = EOFError, gzip.BadGzipFile, zlib.error


class BackupHeader(BaseModel):
    """The field names are part of the file format."""

    adbandit_backup: int  # the store's format
    taken_at: datetime
    identity: StoreCredentials | None  # None if the store has never been served
    placements: list[Annotated[str, Field(pattern=f"^{PLACEMENT_NAME_PATTERN}$")]]
    log_budget_bytes: Annotated[int, Field(ge=0)] | None = None


class KeySnapshot(NamedTuple):
    key: Annotated[str, Field(pattern=KEY_PATTERN)]
    key_type: Literal["none", "string", "hash", "zset", "stream"]  # "none" for a deleted key
    expires_at_ms: Annotated[int, Field(ge=-2, lt=2**53)]  # negative if the key does not expire
    values: list[bytes]


type SnapshotWriter = Callable[[KeySnapshot], None]

SNAPSHOT_ADAPTER = TypeAdapter(KeySnapshot)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a private temporary file, which replaces `path` if the block succeeds."""
    if path.exists() and not (path.is_file() and (is_backup(path) or not path.stat().st_size)):
        raise InvalidInputError(f"{path} exists and is not a backup; choose another name")
    if not path.parent.is_dir():
        raise InvalidInputError(f"directory {path.parent} does not exist")
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.touch(0o600)
        yield temporary_path
        temporary_path.replace(path)


@contextmanager
def open_writer(path: Path, header: BackupHeader) -> Iterator[SnapshotWriter]:
    def write_snapshot(snapshot: KeySnapshot) -> None:
        values = [value.decode("latin-1") for value in snapshot.values]
        lines.write(orjson.dumps((*snapshot[:3], values), option=orjson.OPT_APPEND_NEWLINE))

    with path.open("wb") as file:
        with gzip.open(file, "wb", compresslevel=1) as lines:
            lines.write(header.model_dump_json().encode() + b"\n")
            yield write_snapshot
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def detect_corruption(path: Path) -> Iterator[None]:
    """Convert the errors of reading a malformed backup to `InvalidInputError`."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, LookupError, *DECOMPRESSION_ERRORS):
        raise InvalidInputError(f"{path} is corrupt or truncated") from None


def validate_backup(path: Path) -> BackupHeader:
    """Read the whole file, so that a corrupt one is rejected before the store is changed."""
    if not is_backup(path):
        raise InvalidInputError(f"{path} is not an adbandit backup")
    with detect_corruption(path):
        header = read_header(path)
        for snapshot in read_snapshots(path):
            value_count = len(snapshot.values)
            is_string = snapshot.key_type == "string"
            if value_count % VALUES_PER_ELEMENT[snapshot.key_type] or (
                is_string and value_count != 1
            ):
                raise ValueError(snapshot.key)
    return header


def read_header(path: Path) -> BackupHeader:
    with gzip.open(path) as lines:
        fields = orjson.loads(lines.readline())
    check_format(int(fields["adbandit_backup"]), str(path))
    return BackupHeader.model_validate(fields)


def read_snapshots(path: Path, keys: set[str] | None = None) -> Iterator[KeySnapshot]:
    """Yield the snapshots of `keys`, or of all keys."""
    with gzip.open(path) as lines:
        lines.readline()
        for line in lines:
            if keys is None or line.split(b'"', 2)[1].decode() in keys:  # skips parsing the log
                *fields, values = orjson.loads(line)
                encoded_values = [value.encode("latin-1") for value in values]
                yield SNAPSHOT_ADAPTER.validate_python((*fields, encoded_values))


def is_backup(path: Path) -> bool:
    try:
        with gzip.open(path) as file:
            return file.read(len(FILE_SIGNATURE)) == FILE_SIGNATURE
    except DECOMPRESSION_ERRORS:
        return False
