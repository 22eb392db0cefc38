"""The size limit of the decision log. It is stored in Redis, because all workers share the log."""

import math
from dataclasses import replace

from adbandit.concurrency import gather_in_batches
from adbandit.storage import decision_log, placements
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.store_metadata import StoreMetadata, update_store_metadata

BYTES_PER_MB = 2**20
DEFAULT_LOG_BUDGET_BYTES = 256 * BYTES_PER_MB
# The log is trimmed to this fraction of the budget; the rest is for entries added between trims.
TRIM_TARGET_FRACTION = 0.9


async def measure_log_bytes(client: RedisClient) -> int:
    names = await placements.list_names(client)
    ranges = await gather_in_batches(lambda name: decision_log.measure_range(client, name), names)
    return sum(log_range.size_bytes for log_range in ranges)


async def raise_log_budget(client: RedisClient, requested_bytes: int | None) -> int:
    """Raise the budget to `requested_bytes` if it is lower, and return the budget in force.

    A store without a budget gets one that is large enough for the log that it already holds.
    """
    log_bytes = await measure_log_bytes(client)

    def update(current: StoreMetadata) -> StoreMetadata:
        if current.log_budget_bytes is not None:
            budget_bytes = max(current.log_budget_bytes, requested_bytes or 0)
        else:
            budget_bytes = DEFAULT_LOG_BUDGET_BYTES if requested_bytes is None else requested_bytes
            if log_bytes > budget_bytes:
                budget_bytes = math.ceil(log_bytes / TRIM_TARGET_FRACTION)
        return replace(current, log_budget_bytes=budget_bytes)

    return (await update_store_metadata(client, update)).log_budget_bytes or 0


async def set_log_budget(client: RedisClient, budget_bytes: int) -> None:
    """Set the budget, even to a lower value. Running workers trim the log within a second."""
    await update_store_metadata(
        client, lambda current: replace(current, log_budget_bytes=budget_bytes)
    )


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / BYTES_PER_MB:,.3f}".rstrip("0").rstrip(".") + " MiB"
