import asyncio

import pytest

from adbandit.api import background_tasks


@pytest.mark.anyio
async def test_failed_task_is_logged_and_restarted_until_the_block_exits(monkeypatch, caplog):
    monkeypatch.setattr(background_tasks, "RESTART_DELAY_S", 0)
    errors, restarted, cancelled = [KeyError("a"), OSError("b")], asyncio.Event(), asyncio.Event()

    async def run_failing_loop():
        if errors:
            raise errors.pop()
        restarted.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with background_tasks.run_background_tasks({"example": run_failing_loop}):
        await asyncio.wait_for(restarted.wait(), 20)
    assert cancelled.is_set()
    logged = [(record.log_fields["task"], record.exc_info[0]) for record in caplog.records]
    assert logged == [("example", OSError), ("example", KeyError)]
