"""Attributes a conversion to a decision. Conversions are rare, so they are not batched."""

from adbandit.catalog.loading import read_ad_metadata
from adbandit.domain.decision_id import DecisionIdPayload
from adbandit.domain.records import PlacementRecord, compute_ad_id_checksum
from adbandit.domain.requests import ConversionRequest
from adbandit.errors import DecisionExpiredError
from adbandit.storage.conversions import write_conversion
from adbandit.storage.placements import load_snapshot
from adbandit.storage.redis.client import RedisClient


async def record_conversion(
    client: RedisClient,
    placement: str,
    decision: DecisionIdPayload,
    request: ConversionRequest,
    now: float,
) -> str:
    """Return the status. A reset or a delete does not end the conversion window; a purge does."""
    number = decision.billing_number
    stored_record = (await load_snapshot(client, placement, [])).record
    ad = (await read_ad_metadata(client, placement, number)).get(number)
    is_same_ad = ad and compute_ad_id_checksum(ad.ad_id) == decision.ad_id_checksum
    if stored_record and ad and is_same_ad and not ad.purged:
        settings = PlacementRecord.model_validate_json(stored_record).settings
        window_s = ad.conversion_window_s or settings.conversion_window_s
        if now > decision.time + 1 + window_s:  # the decision's time is rounded down
            raise DecisionExpiredError(f"the conversion window of {window_s:,.0f} s has closed")
        status = await write_conversion(
            client, placement, decision, request.value, request.order_id
        )
        if status != "expired":
            return status
    raise DecisionExpiredError("this click's ad or placement has been purged")
