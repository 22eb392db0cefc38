"""Writes a table atomically, in the format that its file name implies."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from duckdb import DuckDBPyConnection

from adbandit.formatting import FORMULA_START
from adbandit.offline.io.duckdb_session import open_duckdb, quote_identifier, quote_literal
from adbandit.offline.io.formats import (
    TABLE_SUFFIXES,
    get_compression,
    get_table_format,
    validate_output_path,
)

PARQUET_ROW_GROUP_SIZE = 8192  # a row group must fit in memory


def write_query(db: DuckDBPyConnection, query: str, path: Path) -> int:
    """Write the result of `query` to `path`, and return its row count."""
    validate_output_path(path, TABLE_SUFFIXES)
    table_format, relation = get_table_format(path), db.sql(query)
    # Several threads would each buffer 122,880 rows to preserve their order, however long they are.
    db.execute("SET threads = 1")
    option = f"COMPRESSION {get_compression(path)}"
    if table_format == "parquet":
        option = f"ROW_GROUP_SIZE {PARQUET_ROW_GROUP_SIZE}"
    expressions = []
    for name, sql_type in zip(relation.columns, map(str, relation.types), strict=True):
        expression = identifier = quote_identifier(name)
        if table_format == "csv" and sql_type == "VARCHAR":
            expression = rf"regexp_replace({identifier}, {quote_literal(FORMULA_START)}, '''\1')"
        elif table_format != "parquet" and sql_type == "TIMESTAMP WITH TIME ZONE":
            utc_time = f"make_timestamp(epoch_us({identifier}))"
            expression = f"strftime({utc_time}, '%Y-%m-%dT%H:%M:%S.%gZ')"
        expressions.append(f"{expression} AS {identifier}")
    with TemporaryDirectory(prefix=".adbandit-", dir=path.parent) as directory:
        temporary_path = Path(directory, "table").absolute()
        [(row_count,)] = db.execute(
            f"COPY (SELECT {', '.join(expressions)} FROM ({query})) "
            f"TO {quote_literal(temporary_path)} (FORMAT {table_format}, {option})"
        ).fetchall()
        temporary_path.replace(path)
    return int(row_count)


def write_columns(path: Path, columns: Mapping[str, list[Any]]) -> None:
    """Write lists of equal length as columns. None becomes an empty cell."""
    with open_duckdb() as db:
        expressions = ", ".join(f"unnest(?) AS {quote_identifier(name)}" for name in columns)
        db.execute(f"CREATE TABLE columns AS SELECT {expressions}", list(columns.values()))
        write_query(db, "FROM columns", path)
