"""A campaign's delivery plan and its progress, for the pacing tick and for the stats."""

import asyncio
import math
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

from adbandit.allocation.pacer import estimate_ctr
from adbandit.allocation.plan import DeliveryPlan
from adbandit.allocation.traffic import HISTORY_S, HOUR_S, TrafficProfile
from adbandit.billing.ledger import CampaignTotals
from adbandit.domain.campaigns import CampaignRecord, CampaignSettings
from adbandit.domain.eligibility.schedule import is_in_schedule
from adbandit.storage import rollups
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.schema import RollupColumn


class GoalProgress(NamedTuple):
    """In the units of the goal: impressions, clicks or micros."""

    goal: int
    delivered: int
    units_per_impression: float


def get_goal_progress(settings: CampaignSettings, totals: CampaignTotals) -> GoalProgress | None:
    ctr = estimate_ctr(totals.clicks, totals.impressions)
    if settings.impressions is not None:
        return GoalProgress(settings.impressions, totals.impressions, 1.0)
    if settings.clicks is not None:
        return GoalProgress(settings.clicks, totals.clicks, ctr)
    if settings.budget_micros is not None:
        price = (settings.cpm_micros or 0) / 1000 + (settings.cpc_micros or 0) * ctr
        return GoalProgress(settings.budget_micros, totals.spend_micros, price)
    return None


async def build_delivery_plan(
    client: RedisClient, record: CampaignRecord, goal: int, now: float
) -> DeliveryPlan | None:
    """Return None if the flight has no end. Without a start, it starts at its creation."""
    starts_at, ends_at = record.settings.get_flight_interval()
    if math.isinf(ends_at):
        return None
    starts_at = record.created_at if math.isinf(starts_at) else starts_at
    hour_start, cache = now - now % HOUR_S, _traffic_caches.get(client)
    if cache is None or cache.hour_start != hour_start:
        cache = _traffic_caches[client] = _TrafficCache(hour_start)
    profile = await cache.get_profile(client, record.settings)
    return DeliveryPlan(goal, min(starts_at, ends_at - 1), ends_at, profile)


class _TrafficCache:
    """One store's traffic history as of one hour."""

    def __init__(self, hour_start: float) -> None:
        self.hour_start = hour_start
        self._histories: dict[str, Counter[int]] = {}
        self._profiles: dict[tuple[object, ...], TrafficProfile] = {}
        self._lock = asyncio.Lock()  # concurrent ticks must not read the same history

    async def get_profile(self, client: RedisClient, settings: CampaignSettings) -> TrafficProfile:
        schedule, zone = tuple(settings.schedule or ()), ZoneInfo(settings.timezone)
        key = frozenset(settings.placements), schedule, zone
        if key not in self._profiles:
            history = Counter[int]()
            for name in settings.placements:
                history.update(await self._get_history(client, name))
            profile = TrafficProfile.from_history(history, self.hour_start)
            if schedule:
                profile = profile.apply_schedule(
                    lambda time: is_in_schedule(schedule, time, zone), self.hour_start
                )
            self._profiles[key] = profile
        return self._profiles[key]

    async def _get_history(self, client: RedisClient, name: str) -> Counter[int]:
        async with self._lock:
            if name not in self._histories:
                first, last = self.hour_start - HISTORY_S, self.hour_start - 1
                hours = await rollups.list_periods(client, name, "hour", first, last)
                self._histories[name] = Counter(
                    {
                        hour: int(rows[:, RollupColumn.IMPRESSIONS].sum())
                        async for hour, rows in rollups.read_rollups(client, name, "hour", hours)
                    }
                )
        return self._histories[name]


_traffic_caches = WeakKeyDictionary[RedisClient, _TrafficCache]()
