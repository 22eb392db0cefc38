"""Checks that the Redis servers are configured correctly and can accept writes."""

from contextlib import suppress

from adbandit.errors import InvalidInputError, UnavailableError
from adbandit.storage.redis.client import RedisClient

type ServerInfo = dict[str, str]

MIN_MAJOR_VERSION = 7
# Large commands already fail just below maxmemory, because their own buffers count against it.
MAX_MEMORY_UTILIZATION = 0.99
# Redis rejects a script that has a shebang and no flags whenever it would reject a write.
WRITE_PROBE_SCRIPT = "#!lua\nreturn 1"
DURABILITY_WARNING = (
    "this Redis does not persist each write, so a crash would lose counts; "
    "set appendonly yes and appendfsync always"
)


async def read_server_info(client: RedisClient) -> list[ServerInfo]:
    """Return the INFO fields of each master. Managed services allow INFO, but not CONFIG."""
    return [
        dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)
        for reply in await client.execute_on_all_masters("INFO")
    ]


async def check_server(client: RedisClient) -> list[str]:
    """Reject a server that could lose counts silently, and return warnings about lesser risks."""
    masters = await read_server_info(client)
    for info in masters:
        if problem := _find_deployment_problem(info, client) or _find_eviction_problem(info):
            raise InvalidInputError(problem)
    is_durable = all(info.get("aof_enabled") != "0" for info in masters)
    with suppress(UnavailableError):  # INFO omits appendfsync, and managed services reject CONFIG
        replies = await client.execute_on_all_masters("CONFIG", "GET", "appendfsync")
        is_durable &= not any(b"everysec" in reply or b"no" in reply for reply in replies)
    return [] if is_durable else [DURABILITY_WARNING]


async def find_health_problem(client: RedisClient) -> str | None:
    """Describe why a master rejects writes or may evict keys, or return None if none does.

    The description contains no address. Raises `UnavailableError` if a master is unreachable.
    """
    for info in await read_server_info(client):
        if problem := _find_eviction_problem(info) or _find_memory_problem(info):
            return problem
    try:
        await client.execute_on_all_masters("EVAL", WRITE_PROBE_SCRIPT, 0)
    except UnavailableError:
        return "Redis rejects writes: it is read-only, cannot persist to disk, or lacks replicas"
    return None


def _find_deployment_problem(info: ServerInfo, client: RedisClient) -> str | None:
    version = info.get("redis_version")
    if version and int(version.split(".")[0]) < MIN_MAJOR_VERSION:
        return f"this Redis is version {version}; adbandit needs {MIN_MAJOR_VERSION}.0 or later"
    if info.get("cluster_enabled") == "1" and not client.is_cluster:
        return "this Redis is a cluster node; use redis+cluster://host:port"
    if "sentinel_masters" in info:
        return "this server is a sentinel; use redis+sentinel://host:port/master-name"
    return None


def _find_eviction_problem(info: ServerInfo) -> str | None:
    policy = info.get("maxmemory_policy", "noeviction")
    if policy == "noeviction":
        return None
    return (
        f"Redis may evict keys (maxmemory-policy is {policy}), which would lose counts; "
        "set maxmemory-policy to noeviction"
    )


def _find_memory_problem(info: ServerInfo) -> str | None:
    limit_bytes = int(info.get("maxmemory", 0))
    used_bytes = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
    if limit_bytes and used_bytes >= MAX_MEMORY_UTILIZATION * limit_bytes:
        return "Redis has reached maxmemory and rejects writes; raise maxmemory or free memory"
    return None
