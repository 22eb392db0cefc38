"""Reads and parses the stored records of campaigns."""

from functools import partial

from adbandit.concurrency import gather_in_batches
from adbandit.domain.campaigns import CampaignRecord
from adbandit.domain.validation import validate_id
from adbandit.errors import NotFoundError
from adbandit.storage.campaigns import list_campaign_ids, read_raw_record
from adbandit.storage.redis.client import RedisClient


async def read_campaign(client: RedisClient, campaign_id: str) -> CampaignRecord | None:
    """Return the record, also of a deleted campaign."""
    record_json = await read_raw_record(client, validate_id(campaign_id, "campaign"))
    return CampaignRecord.model_validate_json(record_json) if record_json else None


async def read_live_campaign(client: RedisClient, campaign_id: str) -> CampaignRecord:
    """Raise `NotFoundError` if the campaign does not exist or has been deleted."""
    record = await read_campaign(client, campaign_id)
    if record is None or record.deleted:
        raise NotFoundError.campaign(campaign_id)
    return record


async def read_campaigns(
    client: RedisClient, advertiser: str | None = None, *, include_deleted: bool = False
) -> list[CampaignRecord]:
    """Return the campaigns of `advertiser`, or of all advertisers, in order of id."""
    campaign_ids = await list_campaign_ids(client)
    return [
        record
        for record in await gather_in_batches(partial(read_campaign, client), campaign_ids)
        if record and (include_deleted or not record.deleted)
        if advertiser in (None, record.fields.get("advertiser"))
    ]
