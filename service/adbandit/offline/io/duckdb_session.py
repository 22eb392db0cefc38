"""A private DuckDB database with a memory limit and no network access."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from adbandit.errors import InvalidInputError

SETTINGS_SQL = """
    SET autoinstall_known_extensions = false;
    SET autoload_known_extensions = false;
    SET threads = least(current_setting('threads'), 4);
    SET TimeZone = 'UTC';
    SET enable_progress_bar = false;
    SET python_enable_replacements = false;
    -- This optimizer would evaluate the slow branches of CASE and coalesce on every row.
    SET disabled_optimizers = 'common_subexpressions'
"""


@contextmanager
def open_duckdb(memory_limit: str = "800MB") -> Iterator[duckdb.DuckDBPyConnection]:
    """Data beyond `memory_limit` spills to a temporary directory."""
    with (
        TemporaryDirectory(prefix="adbandit-") as directory,
        duckdb.connect(config={"temp_directory": directory, "memory_limit": memory_limit}) as db,
    ):
        try:
            yield db.execute(SETTINGS_SQL)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise InvalidInputError(str(error).splitlines()[0]) from None


def get_temporary_directory(db: duckdb.DuckDBPyConnection) -> Path:
    """The directory that is deleted when `db` closes."""
    [(directory,)] = db.sql("SELECT current_setting('temp_directory')").fetchall()
    return Path(directory)


def quote_literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
