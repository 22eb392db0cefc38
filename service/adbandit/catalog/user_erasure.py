"""Erases the keys that are stored under one user's hashes."""

from adbandit.catalog.loading import read_records
from adbandit.concurrency import gather_in_batches
from adbandit.domain.decision_id import DecisionIdSigner
from adbandit.storage.campaign_frequency import USER_HASH_SALT
from adbandit.storage.keys import PlacementKeys, build_campaign_frequency_key
from adbandit.storage.redis.client import RedisClient


async def erase_user(client: RedisClient, signer: DecisionIdSigner, user: str) -> int:
    """Return the number of keys deleted. Deleted placements are included until they are purged."""
    keys = [build_campaign_frequency_key(signer.hash_user(USER_HASH_SALT, user))]
    for name, record in (await read_records(client)).items():
        placement_keys = PlacementKeys(name)
        keys += (
            placement_keys.build_user_key(signer.hash_user(record.salt, user)),
            placement_keys.build_clicks_key(signer.compute_visitor_tag(name, user).hex()),
        )
    return sum(await gather_in_batches(lambda key: client.execute_command("UNLINK", key), keys))
