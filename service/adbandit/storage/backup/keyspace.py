"""Scans the keys of all placements, campaigns and users, on every master."""

from collections import defaultdict
from collections.abc import AsyncIterator

from adbandit.errors import UnavailableError
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.redis.server_checks import read_server_info

BATCH_SIZE = 500  # keys or stream entries in one command


async def scan_keys(
    client: RedisClient, namespace: str = "", tag_prefix: str = ""
) -> AsyncIterator[dict[str, list[str]]]:
    """Yield batches of the keys `adbandit:<namespace>{<tag_prefix>*}:*`, grouped by hash tag."""
    pattern = f"adbandit:{namespace}{{{tag_prefix}*}}:*"
    for master in await client.get_masters():
        cursor = b""
        while cursor != b"0":
            cursor, keys = await client.execute_on_node(
                master, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH_SIZE
            )
            keys_by_tag = defaultdict(list)
            for key in map(bytes.decode, keys):
                keys_by_tag[get_hash_tag(key)].append(key)
            yield keys_by_tag


def get_hash_tag(key: str) -> str:
    return key[key.index("{") + 1 : key.index("}")]


async def get_topology_fingerprint(client: RedisClient) -> set[object]:
    """Return the run ids and slot ranges of the masters. A scan is complete if they stay equal."""
    fingerprint: set[object] = {info.get("run_id") for info in await read_server_info(client)}
    if client.is_cluster:
        for reply in await client.execute_on_all_masters("CLUSTER", "NODES"):
            fields = next(line for line in reply.splitlines() if b"myself" in line).split()
            node_id, slot_ranges = fields[0], fields[8:]
            if fields[-1].startswith(b"["):
                raise UnavailableError("the cluster is migrating slots; retry when it has finished")
            fingerprint.add((node_id, *slot_ranges))
    return fingerprint
