"""Campaign statistics and `adbandit campaigns`."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from adbandit.analytics.campaign_statistics import read_campaign_statistics, read_campaign_summaries
from adbandit.errors import NotFoundError
from tests.support.engine import choose_ads, create_placement, open_engine
from tests.support.servers import run_cli

pytestmark = pytest.mark.anyio

FLIGHT = {"starts_at": "2090-03-01", "ends_at": "2090-03-10"}
DAY_4_START = datetime(2090, 3, 4, tzinfo=UTC).timestamp()


@pytest.fixture
async def engine(redis_server):
    async with open_engine(redis_server.url) as engine:
        for name in ("p", "q"):
            await create_placement(engine, name, ads={})
        yield engine


async def create_campaign(engine, **fields):
    ads = {"a": {"url": "https://acme.example/"}}
    fields |= {"advertiser": "Acme", "placements": ["p", "q"], "ads": ads}
    await engine.catalog.campaigns.set_campaign("acme", fields, create=True)


async def test_totals_by_ad_placement_and_day_agree_with_the_list(engine, redis_server):
    await create_campaign(engine, cpc=0.1, budget=0.35)
    for name in ("p", "p", "q"):
        [decision_id] = await choose_ads(engine, name)
        await engine.record_feedback(decision_id, 1.0)
    stats = await read_campaign_statistics(engine.client, "acme", time.time())
    assert (stats.impressions, stats.clicks, stats.spend, stats.status) == (3, 3, 0.3, "completed")
    assert (stats.unit, stats.goal, stats.delivered, stats.expected) == ("spend", 0.35, 0.3, None)
    assert [(ad.ad_id, ad.clicks) for ad in stats.ads] == [("acme.a", 3)]
    assert [(each.placement, each.clicks) for each in stats.placements] == [("p", 2), ("q", 1)]
    assert sum(day.clicks for day in stats.daily) == 3
    [summary] = (await read_campaign_summaries(engine.client, time.time())).campaigns
    assert vars(summary).items() <= vars(stats).items()
    line = run_cli("campaigns", "--redis", redis_server.url).stdout.splitlines()[1]
    assert line.split() == ["acme", "Acme", "spend", "0.35", "0.30", "0.30", "completed"]


@pytest.mark.parametrize(
    ("fields", "days_later", "status", "expected", "projected"),
    [
        ({}, -4, "scheduled", 0, 1000),
        ({}, -3, "on_schedule", 0, 1000),
        ({"cpm": 10, "budget": 4}, -3, "at_risk", 0, 400),
        ({}, 0, "at_risk", 300, 0),
        ({"paused": True}, 0, "paused", 300, 0),
        ({}, 7, "ended", 1000, 0),
        ({"impressions": None}, 0, "active", None, None),
    ],
)
async def test_status_without_delivery(engine, fields, days_later, status, expected, projected):
    await create_campaign(engine, **FLIGHT | {"impressions": 1000} | fields)
    now = DAY_4_START + timedelta(days=days_later).total_seconds()
    stats = await read_campaign_statistics(engine.client, "acme", now)
    assert (stats.status, stats.expected, stats.projected) == (status, expected, projected)


async def test_daily_plan_follows_the_days_of_the_time_zone(engine):
    await create_campaign(engine, impressions=1000, timezone="Asia/Tokyo", **FLIGHT)
    daily = (await read_campaign_statistics(engine.client, "acme", DAY_4_START)).daily
    assert [(day.date.day, day.planned) for day in daily] == [(day, 100) for day in range(1, 11)]
    assert [day.delivered for day in daily] == [0] * 4 + [None] * 6


async def test_another_advertiser_sees_nothing(engine):
    await create_campaign(engine)
    assert (await read_campaign_summaries(engine.client, 0, "Globex")).campaigns == []
    with pytest.raises(NotFoundError):
        await read_campaign_statistics(engine.client, "acme", 0, "Globex")


def test_routes_count_conversions(worker_pool):
    name = worker_pool.create_placement([])
    campaign = {"advertiser": name, "placements": [name], "cpm": 2, "ads": {"a": {}}}
    worker_pool.http.put(f"/campaigns/{name}", json=campaign)
    decision_id = worker_pool.choose_ad(name)["decision_id"]
    worker_pool.http.post("/feedback", json={"decision_id": decision_id})
    worker_pool.http.post("/conversion", json={"click_id": decision_id}).raise_for_status()
    stats = worker_pool.http.get(f"/campaigns/{name}/stats").json()
    assert (stats["spend"], stats["conversions"], stats["ads"][0]["conversions"]) == (0.002, 1, 1)
    [summary] = worker_pool.http.get(f"/campaign-stats?advertiser={name}").json()["campaigns"]
    assert summary.items() <= stats.items()
