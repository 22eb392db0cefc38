"""Each user's impressions of frequency-capped campaigns, across all placements."""

import math
import os
from collections import Counter
from collections.abc import Sequence

from adbandit.storage.keys import build_campaign_frequency_key
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.script import Script

USER_HASH_SALT = "campaigns"

_RECORD_SCRIPT = Script("record_campaign_impressions")


async def count_campaign_impressions(
    client: RedisClient, user_hash: str, now: float
) -> Counter[str]:
    """Return the impressions that are still inside their cap's window, by campaign id."""
    key = build_campaign_frequency_key(user_hash)
    members = await client.execute_command("ZRANGEBYSCORE", key, f"({now}", "+inf")
    return Counter(member.decode().partition(":")[0] for member in members)


async def record_campaign_impressions(
    client: RedisClient, user_hash: str, impressions: Sequence[tuple[str, float]], now: float
) -> None:
    """`impressions` holds a campaign id and its cap's window in seconds for each."""
    pairs = [
        part
        for campaign, window_s in impressions
        for part in (now + window_s, f"{campaign}:{os.urandom(4).hex()}")
    ]
    ttl_s = math.ceil(max(window_s for _, window_s in impressions)) + 1
    keys = [build_campaign_frequency_key(user_hash)]
    await client.execute_script(_RECORD_SCRIPT, keys, now, ttl_s, *pairs)
