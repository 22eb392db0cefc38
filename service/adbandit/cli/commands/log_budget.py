"""`adbandit log-budget`."""

from typing import Annotated

from typer import Argument, Option

from adbandit.cli.console import require_confirmation
from adbandit.cli.options import DEFAULT_DATA, DataDir, RedisUrl, validate_log_mb


def configure_log_budget(
    mb: Annotated[
        float | None, Argument(help="The new budget in MiB.", callback=validate_log_mb)
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Drop log entries without confirmation.")] = False,
    redis: RedisUrl = None,
    data: DataDir = DEFAULT_DATA,
) -> None:
    """Print or set the size limit of the decision log."""
    from adbandit.cli.storage import describe_store, run_store_operation
    from adbandit.storage import log_budget
    from adbandit.storage.log_budget import format_megabytes
    from adbandit.storage.redis.client import RedisClient
    from adbandit.storage.store_metadata import read_store_metadata

    async def read_or_set_budget(client: RedisClient) -> None:
        log_bytes = await log_budget.measure_log_bytes(client)
        usage = f"decision log of {describe_store(redis, data)} holds {format_megabytes(log_bytes)}"
        budget_bytes = (await read_store_metadata(client)).log_budget_bytes
        if mb is not None:
            budget_bytes = int(mb * log_budget.BYTES_PER_MB)
            if log_bytes > budget_bytes * log_budget.TRIM_TARGET_FRACTION and not yes:
                require_confirmation(
                    f"the {usage}; a budget of {format_megabytes(budget_bytes)} "
                    "drops its oldest entries permanently."
                )
            await log_budget.set_log_budget(client, budget_bytes)
        budget_text = "not set yet" if budget_bytes is None else format_megabytes(budget_bytes)
        print(f"The {usage}; its budget is {budget_text}.")

    run_store_operation(redis, data, read_or_set_budget)
