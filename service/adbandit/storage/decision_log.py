"""Reads and trims the decision log: a stream per placement, with one entry per commit.

An entry's id is `MILLISECONDS-OFFSET`, where the offset counts the bytes logged before it. So the
size of any range follows from two ids.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adbandit.concurrency import gather_in_batches
from adbandit.storage.keys import PlacementKeys
from adbandit.storage.log_decoder import EligibleSet, FeatureTable, decode_decisions, decode_events
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.schema import LOG_ENTRY_OVERHEAD_BYTES

MAX_ENTRIES_PER_PAGE = 500
TARGET_PAGE_BYTES = 32 * 2**20  # of decoded eligible sets, which dominate with many ads
_INITIAL_ENTRIES_PER_PAGE = 50


class LogPage(NamedTuple):
    """Consecutive entries, decoded. See `log_decoder` for the element types."""

    decisions: NDArray[np.void]
    eligible_sets: list[EligibleSet]
    feature_tables: list[FeatureTable]
    events: NDArray[np.void]
    time: float  # of the first entry
    size_bytes: int
    is_after_gap: bool  # retention overtook the reader, so earlier entries may be missing


class LogRange(NamedTuple):
    size_bytes: int
    oldest_time: float | None
    is_trimmed: bool  # whether older entries were dropped


async def read_entries(client: RedisClient, name: str, since: float = 0) -> AsyncIterator[LogPage]:
    """Yield the log from the Unix time `since` to its current end."""
    key = PlacementKeys(name).log
    newest = await client.execute_command("XREVRANGE", key, "+", "-", "COUNT", 1)
    first_id, last_id, count = b"%d" % max(since * 1000, 0), None, _INITIAL_ENTRIES_PER_PAGE
    while newest and last_id != (end_id := newest[0][0]):
        count = min(count, MAX_ENTRIES_PER_PAGE)
        entries = await client.execute_command(
            "XRANGE", key, last_id or first_id, end_id, "COUNT", count
        )
        # Each page repeats the previous page's last entry, unless retention has dropped it.
        has_overlap = bool(entries) and entries[0][0] == last_id
        is_after_gap = last_id is not None and not has_overlap
        entries = entries[1:] if has_overlap else entries
        if not (entries or is_after_gap):
            return
        decisions, events = ([fields[index] for _, fields in entries] for index in (1, 3))
        size_bytes = sum(map(len, decisions + events)) + LOG_ENTRY_OVERHEAD_BYTES * len(entries)
        time_ms, _ = _parse_entry_id((entries or newest)[0][0])
        decoded = decode_decisions(decisions)
        yield LogPage(
            *decoded, decode_events(b"".join(events)), time_ms / 1000, size_bytes, is_after_gap
        )
        last_id = entries[-1][0] if entries else end_id
        mask_bytes = sum([len(each.mask) for each in decoded.eligible_sets])
        count = max(count * TARGET_PAGE_BYTES // (mask_bytes + 1), 2)


async def measure_range(client: RedisClient, name: str, since_ms: int = 0) -> LogRange:
    keys = PlacementKeys(name)
    first, end_offset = await asyncio.gather(
        client.execute_command("XRANGE", keys.log, since_ms, "+", "COUNT", 1),
        client.execute_command("HGET", keys.state, "log_bytes"),
    )
    if not first:
        return LogRange(0, None, int(end_offset or 0) > 0)
    time_ms, offset = _parse_entry_id(first[0][0])
    return LogRange(int(end_offset or 0) - offset, time_ms / 1000, offset > 0)


async def trim_logs(client: RedisClient, names: list[str], budget_bytes: int) -> None:
    """Drop the oldest entries across all placements until the rest fit `budget_bytes`.

    Only times stored in the logs are used, so the worker's clock cannot affect the cutoff.
    """

    async def measure_ranges(since_ms: int) -> list[LogRange]:
        return await gather_in_batches(lambda name: measure_range(client, name, since_ms), names)

    async def read_newest_time_ms(name: str) -> int:
        return int(await client.execute_command("HGET", PlacementKeys(name).state, "log_ms") or 0)

    ranges = await measure_ranges(0)
    if (size := sum(each.size_bytes for each in ranges)) <= budget_bytes:
        return
    names = [name for name, each in zip(names, ranges, strict=True) if each.size_bytes]
    # Bisect: a cutoff at `low` keeps too much, and one at `high` fits.
    low = int(min(each.oldest_time for each in ranges if each.oldest_time) * 1000)
    high = max(await gather_in_batches(read_newest_time_ms, names)) + 1
    guess = low + int((high - low) * (1 - 0.975 * budget_bytes / size))  # exact for even traffic
    while high - low > 1:
        size = sum(each.size_bytes for each in await measure_ranges(guess))
        low, high = (guess, high) if size > budget_bytes else (low, guess)
        if 0.95 * budget_bytes <= size <= budget_bytes:
            break
        guess = (low + high) // 2
    await gather_in_batches(
        lambda name: client.execute_command("XTRIM", PlacementKeys(name).log, "MINID", high), names
    )


def _parse_entry_id(entry_id: bytes) -> tuple[int, int]:
    time_ms, offset = entry_id.split(b"-")
    return int(time_ms), int(offset)
