"""The units of work in a batch, and their results."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from adbandit.domain.campaign_terms import CampaignTerms
from adbandit.domain.context import Context
from adbandit.domain.decision_id import DecisionIdPayload
from adbandit.domain.records import AdRecord
from adbandit.domain.requests import ChooseRequest
from adbandit.storage.schema import EventType

type Page = dict[str, list[CampaignTerms]]  # the campaigns selected so far, by placement


@dataclass(slots=True)
class Decision:
    ad: AdRecord
    probability: float
    id: bytes


@dataclass(slots=True)
class Job:
    """One request's part in a batch."""

    origin: str | None  # of a cross-origin page, which the placement must list
    result: asyncio.Future[Any] = field(init=False)


@dataclass(slots=True)
class ChooseJob(Job):
    """One page's slots in one placement. Its result is a `Decision` or None for each slot."""

    slots: list[ChooseRequest]
    default_context: Context | None = None  # derived from headers; a slot's own keys win
    visitor_tag: bytes = b""  # for the decision ids, if the request has a `user`
    page: Page | None = None  # shared by the jobs of one page
    campaign_impressions: Mapping[str, int] | None = field(init=False, default=None)  # the user's
    # The column of the ad in each slot filled so far, or None. Every plan starts it anew.
    columns: list[int | None] = field(init=False)
    decisions: list[Decision | None] = field(init=False)


@dataclass(slots=True)
class FeedbackJob(Job):
    """A view or a reward. Its result is "recorded", "duplicate" or "ignored"."""

    decision: DecisionIdPayload
    event_type: EventType
    reward: float = 0.0
    visitor_hash: str | None = None  # whose click limit applies to a reward


@dataclass(slots=True)
class IgnoredRequestJob(Job):
    """A request from a bot or a prefetch. Only its reason is counted; its result is "ignored"."""

    reason: str
