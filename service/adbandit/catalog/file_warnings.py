"""Warnings about an ads file that is valid but probably not what its author intends."""

from collections import defaultdict
from functools import partial

from adbandit.catalog.editor import PlacementEditor
from adbandit.catalog.patches import describe_resource
from adbandit.concurrency import gather_in_batches
from adbandit.storage import placements
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.schema import CounterColumn

CREATIVE_FIELDS = ("title", "image", "url")
CAP_FIELDS = {"max_impressions", "daily_impressions", "frequency_cap"}


async def find_changed_creative_warnings(client: RedisClient, editor: PlacementEditor) -> list[str]:
    changed_fields_by_ad = {
        change.ad_id: changed_fields
        for change in editor.changes
        if change.ad_id and not change.created
        if (changed_fields := [name for name in CREATIVE_FIELDS if name in change.fields])
    }
    if not changed_fields_by_ad:
        return []
    rows = (await placements.load_snapshot(client, editor.name)).counters.rows
    served_numbers = {row[CounterColumn.AD] for row in rows if row[CounterColumn.IMPRESSIONS]}
    return [
        f"{describe_resource(editor.name, ad_id)} has a new {' and '.join(changed_fields)} but "
        "keeps the previous creative's counts; give a new creative a new id"
        for ad_id, changed_fields in changed_fields_by_ad.items()
        if editor.ads[ad_id].number in served_numbers
    ]


async def find_split_cap_warnings(
    client: RedisClient, editors: list[PlacementEditor], other_placements: list[str]
) -> list[str]:
    """Warn of each capped ad of `editors` whose id appears in several placements."""
    placements_by_ad = defaultdict(list)
    capped_ad_ids = set()
    for editor in editors:
        for ad in editor.ads.values():
            placements_by_ad[ad.ad_id].append(editor.name)
            if ad.fields.keys() & CAP_FIELDS and not ad.campaign:
                capped_ad_ids.add(ad.ad_id)
    if capped_ad_ids:
        replies = await gather_in_batches(partial(placements.list_ad_ids, client), other_placements)
        for name, ad_ids in zip(other_placements, replies, strict=True):
            for ad_id in capped_ad_ids.intersection(ad_ids):
                placements_by_ad[ad_id].append(name)
    return [
        f'ad "{ad_id}" is capped and appears in {", ".join(names)}; '
        "each placement counts its caps separately"
        for ad_id, names in placements_by_ad.items()
        if ad_id in capped_ad_ids and len(names) > 1
    ]
