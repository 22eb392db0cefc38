"""Records what each ads file contained for a placement when that file was last applied.

The record outlives a purge, so that a restart does not recreate a purged placement.
"""

import orjson

from adbandit.storage.keys import PlacementKeys
from adbandit.storage.redis.client import RedisClient

MAX_FILES_PER_PLACEMENT = 8

# A digest of each value: by ad id ("" for the placement itself), then by field.
type FileDigests = dict[str, dict[str, str]]
type AppliedFiles = dict[str, FileDigests]  # by file name, least recently changed first


def build_applied_files_key(placement: str) -> str:
    return PlacementKeys(placement).prefix + "files"


async def read_applied_files(client: RedisClient, placement: str) -> AppliedFiles:
    stored_json = await client.execute_command("GET", build_applied_files_key(placement))
    applied_files: AppliedFiles = orjson.loads(stored_json or b"{}")
    return applied_files


async def record_applied_file(
    client: RedisClient, placement: str, file_name: str, digests: FileDigests
) -> None:
    applied_files = await read_applied_files(client, placement)
    if applied_files.pop(file_name, None) != digests:
        entries = [*applied_files.items(), (file_name, digests)][-MAX_FILES_PER_PLACEMENT:]
        key = build_applied_files_key(placement)
        await client.execute_command("SET", key, orjson.dumps(dict(entries)))
