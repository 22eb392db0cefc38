"""Reads the decision log, joins each decision with its reward and view, and writes the file."""

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple
from zoneinfo import ZoneInfo

from duckdb import DuckDBPyConnection

from adbandit.catalog.loading import parse_live_record, read_ad_metadata
from adbandit.domain.decision_id import DecisionIdSigner
from adbandit.domain.records import AdRecord, PlacementRecord
from adbandit.domain.validation import parse_datetime, validate_id
from adbandit.errors import InvalidInputError
from adbandit.offline.export.eligible_cells import BlobStore, EligibleCellFormatter
from adbandit.offline.export.staging import LogStager, build_lines_sql
from adbandit.offline.io.duckdb_session import open_duckdb, quote_identifier, quote_literal
from adbandit.offline.io.formats import TABLE_SUFFIXES, validate_output_path
from adbandit.offline.io.log_schema import CONTEXT_PREFIX
from adbandit.offline.io.table_writer import write_query
from adbandit.storage import decision_log, placements
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.schema import EventType
from adbandit.storage.store_metadata import read_store_metadata

MEMORY_LIMIT = "400MB"
FORMATTED_ROWS_PER_QUERY = 4096
READING_FRACTION, FORMATTING_FRACTION = 0.5, 0.4  # of the progress bar

# Separate statements, so that each operator has the whole memory limit and can spill to disk.
JOIN_SQL = """
    CREATE OR REPLACE TABLE events AS
        SELECT writer_id, sequence_number,
            max(reward) FILTER (type = {types.REWARD:d}) AS reward,
            bool_or(type = {types.VIEW:d}) AS viewed,
            count() FILTER (type = {types.CONVERSION:d}) AS conversions,
            sum(reward) FILTER (type = {types.CONVERSION:d}) AS conversion_value
        FROM events GROUP BY ALL;
    CREATE OR REPLACE TABLE decisions AS
        SELECT decisions.rowid AS log_index, floor(time * 1000)::BIGINT AS time_ms, billing_number,
            probability, coalesce(reward, 0) AS reward, coalesce(viewed, false) AS viewed, held_out,
            coalesce(reward, 0) > 0 OR reward_deadline <= {now} OR epoch != {epoch} AS final,
            segment, numbers_offset, mask_offset, value, decision_id, context, conversions,
            conversion_value
        FROM decisions LEFT JOIN events USING (writer_id, sequence_number);
    CREATE OR REPLACE TABLE decisions AS FROM decisions ORDER BY time_ms, log_index;
    CREATE TABLE formatted AS SELECT *, '' AS eligible FROM decisions LIMIT 0"""
OUTPUT_SQL = """
    SELECT make_timestamp_ms(time_ms)::TIMESTAMPTZ AS time, {placement} AS placement,
        getvariable('ad_ids')[billing_number + 1] AS ad, probability, reward, final, viewed,
        held_out AS holdout, nullif(getvariable('segments')[segment + 1], '') AS segment, eligible,
        coalesce(nullif(value, 'NaN'), getvariable('current_values')[billing_number + 1]) AS value,
        nullif(decision_id, '') AS decision_id, coalesce(conversions, 0) AS conversions,
        round(coalesce(conversion_value, 0), 6) AS conversion_value, {context_columns}
    FROM formatted"""


class ExportResult(NamedTuple):
    """The field names are the keys of the JSON output."""

    rows: int
    open_rows: int  # decisions that can still receive a reward
    warning: str | None


async def export_decisions(
    client: RedisClient,
    placement: str,
    path: Path,
    since: str | None = None,
    until: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> ExportResult:
    """Write the decisions from `since` to `until`, both in the placement's time zone by default."""
    validate_output_path(path, TABLE_SUFFIXES)
    # Both are read before the log, so that a `final` row cannot lack its reward.
    now, record = time.time(), await _read_record(client, validate_id(placement, "placement"))
    start, stop = _parse_time_range(since, until, ZoneInfo(record.settings.timezone))
    metadata = await read_store_metadata(client)
    signer = DecisionIdSigner(metadata.secret or "", metadata.signing_secrets)

    with open_duckdb(MEMORY_LIMIT) as db, TemporaryFile() as blob_file:
        blobs = BlobStore(blob_file)
        stager = LogStager(db, blobs, placement, signer, (start, stop))
        ad_ids, first_time = await _stage_log(client, placement, start, stager, progress)
        log_range = await decision_log.measure_range(client, placement)
        await _set_lookup_variables(db, client, placement, ad_ids)

        db.execute(JOIN_SQL.format(types=EventType, now=now, epoch=record.epoch))
        _format_eligible_cells(db, EligibleCellFormatter(blobs, ad_ids), progress)
        context_columns = _build_context_sql([*record.settings.features, *stager.features])
        query = OUTPUT_SQL.format(
            placement=quote_literal(placement), context_columns=context_columns
        )
        row_count = write_query(db, query, path)
        [(open_row_count,)] = db.sql("SELECT count(*) FROM formatted WHERE NOT final").fetchall()

    warning = None
    if log_range.is_trimmed and start < (log_range.oldest_time or inf):
        cutoff = datetime.fromtimestamp(first_time or now, UTC)
        warning = (
            f"retention has dropped the decisions before {cutoff:%Y-%m-%d %H:%M:%S} UTC; "
            "export more often, or raise the store's log budget"
        )
    return ExportResult(row_count, open_row_count, warning)


async def _read_record(client: RedisClient, placement: str) -> PlacementRecord:
    return parse_live_record(placement, await placements.load_snapshot(client, placement, []))


def _parse_time_range(since: str | None, until: str | None, zone: ZoneInfo) -> tuple[float, float]:
    bounds = {"since": 0.0, "until": inf}
    for name, text in ("since", since), ("until", until):
        try:
            if text is not None:
                bounds[name] = parse_datetime(text, zone, end=name == "until").timestamp()
        except ValueError, OverflowError:
            raise InvalidInputError(
                f"`{name}` is {text!r:.80}; use a date or time such as 2026-03-31 or "
                "2026-03-31T14:00+02:00"
            ) from None
    if bounds["since"] >= bounds["until"]:
        raise InvalidInputError("`since` must be earlier than `until`")
    return max(bounds["since"], 0), bounds["until"]


async def _stage_log(
    client: RedisClient,
    placement: str,
    start: float,
    stager: LogStager,
    progress: Callable[[float], object],
) -> tuple[dict[int, str], float | None]:
    """Return the ad id of each billing number, and the time from which the log was complete."""
    total_bytes = (
        await decision_log.measure_range(client, placement, int(start * 1000))
    ).size_bytes
    ad_ids: dict[int, str] = {}
    read_bytes, first_time = 0, None
    # A reward follows its decision, so the log is read to its end, regardless of `until`.
    async for page in decision_log.read_entries(client, placement, start):
        if first_time is None:
            # The first page fixes the end of the range, so this covers every ad in it.
            metadata = await read_ad_metadata(client, placement)
            ad_ids, first_time = {number: ad.ad_id for number, ad in metadata.items()}, page.time
        if page.is_after_gap:  # the rewards of earlier decisions may have been in the gap
            stager.discard_decisions()
            first_time = page.time
        stager.add_page(page, ad_ids)
        read_bytes += page.size_bytes
        progress(READING_FRACTION * min(1, read_bytes / max(total_bytes, 1)))
    stager.flush_rows()
    return ad_ids, first_time


async def _set_lookup_variables(
    db: DuckDBPyConnection, client: RedisClient, placement: str, ad_ids: dict[int, str]
) -> None:
    """Set the lists that `OUTPUT_SQL` indexes by billing number and by segment."""
    # A version 1 entry has no value, so its ad's current value is the best available.
    needs_values = db.sql("FROM decisions WHERE version = 1 LIMIT 1").fetchall()
    snapshot = await placements.load_snapshot(client, placement, None if needs_values else [])
    values = {
        number: ad.settings.value or 1.0
        for ad in map(AdRecord.model_validate_json, snapshot.ads)
        for number in ad.billing_numbers
    }
    numbers = range(max(ad_ids, default=0) + 1)
    segments = parse_live_record(placement, snapshot).segments
    db.execute("SET VARIABLE ad_ids = ?::VARCHAR[]", [list(map(ad_ids.get, numbers))])
    db.execute("SET VARIABLE current_values = ?::DOUBLE[]", [list(map(values.get, numbers))])
    db.execute("SET VARIABLE segments = ?::VARCHAR[]", [segments])


def _format_eligible_cells(
    db: DuckDBPyConnection, formatter: EligibleCellFormatter, progress: Callable[[float], object]
) -> None:
    """Copy `decisions` to `formatted` in order, adding the `eligible` column."""
    [(row_count,)] = db.sql("SELECT count(*) FROM decisions").fetchall()
    for start in range(0, row_count, FORMATTED_ROWS_PER_QUERY):
        stop = start + FORMATTED_ROWS_PER_QUERY
        rows = f"(FROM decisions WHERE rowid >= {start} AND rowid < {stop})"
        keys = db.sql(f"SELECT time_ms // 86400000, numbers_offset, mask_offset FROM {rows}")
        columns = (column.tolist() for column in keys.fetchnumpy().values())
        db.execute(
            f"INSERT INTO formatted FROM {rows} POSITIONAL JOIN {build_lines_sql('eligible')}",
            ["\n".join(map(formatter.format_cell, *columns, strict=True))],
        )
        progress(READING_FRACTION + FORMATTING_FRACTION * start / row_count)
    db.execute("DROP TABLE decisions")


def _build_context_sql(features: Iterable[str]) -> str:
    return ", ".join(
        f"nullif(json_extract_string(context, {quote_literal('/' + feature)}), '') "
        f"AS {quote_identifier(CONTEXT_PREFIX + feature)}"
        for feature in dict.fromkeys(features)
    )
