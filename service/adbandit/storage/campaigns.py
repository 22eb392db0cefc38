"""The keys and records of campaigns. Records are opaque JSON here; `catalog` interprets them."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import batched

from adbandit.storage.redis.client import RedisClient
from adbandit.storage.store_metadata import COMPARE_AND_SET_SCRIPT

CAMPAIGNS_KEY = "adbandit:campaigns"
FAN_OUTS_KEY = "adbandit:fan-outs"  # the start time of each unfinished one, by CAMPAIGN:TOKEN
CAMPAIGN_TAG_PREFIX = "campaign:"  # a placement's name has no colon, so hash tags cannot collide


class CampaignKeys:
    """One campaign's keys. A backup includes every key that starts with `prefix`."""

    def __init__(self, campaign_id: str) -> None:
        self.prefix = prefix = f"adbandit:{{{CAMPAIGN_TAG_PREFIX}{campaign_id}}}:"
        self.state = prefix + "state"
        self.ledger = prefix + "ledger"  # apart from `state`, which a backup copies later
        self.ledger_keys = [self.ledger, prefix + "usage", prefix + "charges", prefix + "credits"]


async def list_campaign_ids(client: RedisClient) -> list[str]:
    """Include deleted campaigns, and any whose creation was interrupted and has no record."""
    return sorted(map(bytes.decode, await client.execute_command("SMEMBERS", CAMPAIGNS_KEY)))


async def replace_index(client: RedisClient, hash_tags: Iterable[str]) -> None:
    """List only the campaigns among `hash_tags`, and schedule a fan-out of each."""
    await client.execute_command("UNLINK", CAMPAIGNS_KEY)
    for tag in hash_tags:
        if (campaign_id := tag.removeprefix(CAMPAIGN_TAG_PREFIX)) != tag:
            await client.execute_command("SADD", CAMPAIGNS_KEY, campaign_id)
            await client.execute_command("HSET", FAN_OUTS_KEY, campaign_id, 0)


async def count_campaigns(client: RedisClient) -> int:
    return int(await client.execute_command("SCARD", CAMPAIGNS_KEY))


async def read_raw_record(client: RedisClient, campaign_id: str) -> bytes:
    """Return b"" if the campaign has never existed."""
    return await client.execute_command("HGET", CampaignKeys(campaign_id).state, "record") or b""


async def save_record(client: RedisClient, campaign_id: str, expected: bytes, record: str) -> bool:
    """Replace the record `expected`, or return False if another edit came first."""
    if not expected:  # listed first, so that no campaign is ever unlisted
        await client.execute_command("SADD", CAMPAIGNS_KEY, campaign_id)
    keys = [CampaignKeys(campaign_id).state]
    return bool(
        await client.execute_script(COMPARE_AND_SET_SCRIPT, keys, "record", expected, record)
    )


@asynccontextmanager
async def track_fan_outs(client: RedisClient, campaign_ids: Sequence[str]) -> AsyncIterator[None]:
    """List the campaigns as unfinished, until the block completes without an exception."""
    entries = [f"{campaign_id}:{secrets.token_hex(8)}" for campaign_id in campaign_ids]
    if entries:
        arguments = [argument for entry in entries for argument in (entry, time.time())]
        await client.execute_command("HSET", FAN_OUTS_KEY, *arguments)
    yield
    await remove_fan_outs(client, entries)


async def list_fan_outs(client: RedisClient, started_before: float) -> dict[str, str]:
    """Return the campaign id of each unfinished fan-out, by entry."""
    reply = await client.execute_command("HGETALL", FAN_OUTS_KEY)
    return {
        entry: entry.partition(":")[0]
        for entry, start_time in batched(map(bytes.decode, reply), 2, strict=True)
        if float(start_time) < started_before
    }


async def remove_fan_outs(client: RedisClient, entries: Sequence[str]) -> None:
    if entries:
        await client.execute_command("HDEL", FAN_OUTS_KEY, *entries)
