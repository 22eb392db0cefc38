"""Runs a worker's background tasks, and restarts any that raises an exception."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

RESTART_DELAY_S = 1.0

type TaskFunction = Callable[[], Awaitable[None]]

logger = logging.getLogger("adbandit")


@asynccontextmanager
async def run_background_tasks(functions: Mapping[str, TaskFunction]) -> AsyncIterator[None]:
    """Run `functions`, keyed by the name that the log uses, until the block exits."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_supervise_task(*item)) for item in functions.items()]
        yield
        for task in tasks:
            task.cancel()


async def _supervise_task(name: str, function: TaskFunction) -> None:
    while True:
        try:
            return await function()
        except Exception:
            logger.exception(
                "background task failed; restarting it", extra={"log_fields": {"task": name}}
            )
        await asyncio.sleep(RESTART_DELAY_S)
