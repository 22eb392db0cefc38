"""Checks that Redis accepts writes and evicts no keys, and logs each change of that state."""

import asyncio
import logging
from contextlib import suppress

from adbandit.errors import UnavailableError
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.redis.server_checks import find_health_problem

CHECK_INTERVAL_S = 10

logger = logging.getLogger("adbandit")


class StoreHealthMonitor:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._logged_problem: str | None = None

    async def find_problem(self) -> str | None:
        """Describe the problem, if any. Raises `UnavailableError` if Redis is unreachable."""
        problem = await find_health_problem(self._client)
        if problem != self._logged_problem:
            self._logged_problem = problem
            if problem:
                logger.error("Redis is unhealthy", extra={"log_fields": {"detail": problem}})
            else:
                logger.info("Redis is healthy again")
        return problem

    async def run_check_loop(self) -> None:
        """Evictions fail no request, so without a probe or a scraper only this loop logs them."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            with suppress(UnavailableError):  # failing requests log this
                await self.find_problem()
