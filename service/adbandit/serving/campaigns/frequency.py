"""Loads and stores the counts behind campaigns' frequency caps, around a commit.

A user's record is in its own hash slot, so it cannot be part of the commit. It is stored before
the response is sent, which makes a cap exact for a visitor's successive requests.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from adbandit.domain.decision_id import DecisionIdSigner
from adbandit.serving.campaigns.groups import AdGroups
from adbandit.serving.jobs import ChooseJob, Job
from adbandit.storage import campaign_frequency
from adbandit.storage.redis.client import RedisClient

TIMEOUT_S = 0.25  # less than the time between the commit deadline and the request timeout

logger = logging.getLogger("adbandit")


async def load_campaign_impressions(
    client: RedisClient, signer: DecisionIdSigner, jobs: list[Job], groups: AdGroups, now: float
) -> None:
    """A user whose record cannot be read counts as having reached every cap."""
    pending = [
        pair for pair in _list_user_jobs(signer, jobs) if pair[0].campaign_impressions is None
    ]
    results = await _gather_with_timeout(
        [campaign_frequency.count_campaign_impressions(client, user, now) for _, user in pending]
    )
    at_every_cap = {campaign: cap.impressions for campaign, cap in groups.frequency_caps.items()}
    for (job, _), counts in zip(pending, results, strict=True):
        job.campaign_impressions = at_every_cap if counts is None else counts


async def store_campaign_impressions(
    client: RedisClient,
    signer: DecisionIdSigner,
    jobs: list[Job],
    placement: str,
    groups: AdGroups,
    now: float,
) -> None:
    caps, writes = groups.frequency_caps, []
    for job, user_hash in _list_user_jobs(signer, jobs):
        served = (job.page or {}).get(placement, ())
        if impressions := [(each.id, caps[each.id].per_s) for each in served if each.id in caps]:
            writes.append(
                campaign_frequency.record_campaign_impressions(client, user_hash, impressions, now)
            )
    await _gather_with_timeout(writes)


async def _gather_with_timeout[Result](
    operations: list[Coroutine[Any, Any, Result]],
) -> list[Result | None]:
    """Return None for an operation that fails or is slow, so one user's shard fails no batch."""
    tasks = [asyncio.create_task(operation) for operation in operations]
    if not tasks:
        return []
    done, pending = await asyncio.wait(tasks, timeout=TIMEOUT_S)
    for task in pending:
        task.cancel()  # its command has been sent, and may still take effect
    succeeded = {task for task in done if not task.exception()}
    if len(succeeded) < len(tasks):
        logger.warning(
            "%d campaign frequency records were unavailable", len(tasks) - len(succeeded)
        )
    return [task.result() if task in succeeded else None for task in tasks]


def _list_user_jobs(signer: DecisionIdSigner, jobs: list[Job]) -> list[tuple[ChooseJob, str]]:
    return [
        (job, signer.hash_user(campaign_frequency.USER_HASH_SALT, user))
        for job in jobs
        if isinstance(job, ChooseJob) and (user := job.slots[0].user)
    ]
