"""Startup and health checks against a real Redis."""

from contextlib import contextmanager

import pytest

from adbandit.errors import UnavailableError
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.redis.server_checks import find_health_problem
from tests.support.outages import (
    exhaust_redis_memory,
    fail_redis_persistence,
    make_redis_read_only,
    stop_redis,
)

pytestmark = pytest.mark.anyio


@contextmanager
def enable_eviction(server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    yield
    server.client.config_set("maxmemory-policy", "noeviction")


@pytest.mark.parametrize(
    ("inject_fault", "expected_text"),
    [
        (exhaust_redis_memory, "reached maxmemory"),
        (enable_eviction, "allkeys-lru"),
        (make_redis_read_only, "read-only"),
        (fail_redis_persistence, "disk"),
    ],
)
async def test_health_problem_is_reported_while_it_lasts(redis_server, inject_fault, expected_text):
    async with RedisClient(redis_server.url) as client:
        with inject_fault(redis_server):
            assert expected_text in await find_health_problem(client)
        assert await find_health_problem(client) is None
    assert redis_server.client.dbsize() == 0


async def test_health_check_raises_if_redis_is_unreachable(redis_server):
    async with RedisClient(redis_server.url) as client:
        with stop_redis(redis_server), pytest.raises(UnavailableError, match="unreachable"):
            await find_health_problem(client)
