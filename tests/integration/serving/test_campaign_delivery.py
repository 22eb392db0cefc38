"""Campaigns across placements: exact limits, pacing, pages and frequency caps."""

import asyncio
import itertools
import random
import time
from collections import Counter
from datetime import UTC, datetime

import pytest

from adbandit.domain.requests import ChooseRequest
from tests.support.engine import open_engine
from tests.support.replicated import Cluster
from tests.support.worker_pool import WorkerPool

HOUSE_ADS = {"house": {"fallback": True}}
_campaign_numbers = itertools.count()


def create_campaign(pool, placements, ads=("a", "b"), **fields):
    campaign = f"delivery{next(_campaign_numbers)}"
    body = {"placements": placements, "ads": {ad_id: {} for ad_id in ads}} | fields
    response = pool.http.put(f"/campaigns/{campaign}", json=body)
    assert response.status_code == 200, response.text
    return campaign


def create_placements(pool, count=3, **settings):
    return [pool.create_placement(HOUSE_ADS, **settings) for _ in range(count)]


def count_campaigns(pool, placements, request_count, concurrency=48, **fields):
    async def choose_ad(post, index):
        placement = placements[index % len(placements)]
        return (await post("/choose", {"placement": placement, **fields}))["campaign"]

    return Counter(pool.run_concurrent_requests(choose_ad, request_count, concurrency))


def format_time(unix_time):
    return datetime.fromtimestamp(unix_time, UTC).isoformat()


def assert_goal_is_exact_when_traffic_moves(pool):
    placements = create_placements(pool)
    campaign = create_campaign(pool, placements, impressions=1501, cpm=2)
    assert count_campaigns(pool, placements, 300)[campaign] > 250
    count_campaigns(pool, placements[:1], 1700)
    counts = [pool.get_counts(placement) for placement in placements]
    assert sum(n for each in counts for ad_id, n in each.items() if ad_id != "house") == 1501


def test_goal_is_exact_on_one_server(worker_pool):
    assert_goal_is_exact_when_traffic_moves(worker_pool)


def test_goal_is_exact_on_a_cluster():
    with Cluster(replicas=0) as cluster, WorkerPool(cluster.url) as pool:
        assert_goal_is_exact_when_traffic_moves(pool)


def test_changed_goal_counts_earlier_impressions(worker_pool):
    placements = create_placements(worker_pool)
    campaign = create_campaign(worker_pool, placements)
    assert count_campaigns(worker_pool, placements, 90)[campaign] == 90
    for goal, expected in (1000, 60), (200, 50), (100, 0):
        worker_pool.http.patch(f"/campaigns/{campaign}", json={"impressions": goal})
        assert count_campaigns(worker_pool, placements, 60, concurrency=1)[campaign] == expected
    reasons = {ad["ad_id"]: ad["reason"] for ad in worker_pool.get_stats(placements[0])["ads"]}
    assert reasons[f"{campaign}.a"] == "campaign_limit"


def test_cpm_budget_buys_a_whole_number_of_impressions(worker_pool):
    placements = create_placements(worker_pool)
    campaign = create_campaign(worker_pool, placements, budget=1, cpm=3)
    assert count_campaigns(worker_pool, placements, 700)[campaign] == 333


def test_purging_a_placement_keeps_its_charges(worker_pool):
    [placement] = create_placements(worker_pool, 1)
    campaign = create_campaign(worker_pool, [placement], cpm=1000)
    count_campaigns(worker_pool, [placement], 30)
    worker_pool.http.delete(f"/placements/{placement}?purge=true").raise_for_status()
    assert worker_pool.http.get(f"/campaigns/{campaign}/stats").json()["spend"] == 30


def test_cpc_budget_delivers_few_free_clicks(worker_pool):
    placements, rng = create_placements(worker_pool), random.Random(1)
    campaign = create_campaign(worker_pool, placements, budget=50, cpc=0.25)

    async def visit_page(post, index):
        decision = await post("/choose", {"placement": placements[index % 3]})
        if is_clicked := decision["campaign"] == campaign and rng.random() < 0.2:
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return is_clicked

    assert 200 <= sum(worker_pool.run_concurrent_requests(visit_page, 2500, concurrency=16)) < 210


def test_unpaced_requests_go_to_the_highest_revenue_then_to_house_ads(worker_pool):
    placements = create_placements(worker_pool, 1)
    cheap, dear = (create_campaign(worker_pool, placements, impressions=20, cpm=n) for n in (1, 9))
    served = [worker_pool.choose_ad(placements[0])["campaign"] for _ in range(45)]
    assert served == [dear] * 20 + [cheap] * 20 + [None] * 5


def test_paced_campaign_follows_its_schedule(worker_pool):
    placements, start = create_placements(worker_pool), time.time()
    worker_pool.set_clock(start)
    flight = {"starts_at": format_time(start), "ends_at": format_time(start + 60)}
    campaign, delivered = create_campaign(worker_pool, placements, impressions=600, **flight), 0
    for second in range(60):
        worker_pool.set_clock(start + second * 1.0001 + 0.4)
        delivered += count_campaigns(worker_pool, placements, 45, concurrency=3)[campaign]
        assert abs(delivered - 10 * (second + 1)) <= 0.04 * 600
    assert delivered >= 597


def test_page_has_no_competitors_and_no_needless_repeats(worker_pool):
    placements = create_placements(worker_pool)
    first, second, other = (
        create_campaign(worker_pool, placements, advertiser=name, category=category, cpm=1)
        for name, category in [("Acme", "DB"), ("Bolt", "db"), ("Cask", "wine")]
    )
    body = {"slots": [{"placement": placement} for placement in placements]}

    async def fill_page(post, _):
        return [each["campaign"] for each in (await post("/choose/batch", body))["decisions"]]

    pages = worker_pool.run_concurrent_requests(fill_page, 300, concurrency=32)
    assert {frozenset(page) for page in pages} == {frozenset([n, other]) for n in (first, second)}


def test_frequency_cap_holds_across_placements(worker_pool):
    placements = create_placements(worker_pool)
    cap = {"impressions": 2, "per_s": 3600}
    campaign = create_campaign(worker_pool, placements, frequency_cap=cap)
    assert count_campaigns(worker_pool, placements, 12, concurrency=1, user="ann")[campaign] == 2
    assert count_campaigns(worker_pool, placements, 6)[campaign] == 0
    body = {"user": "bob", "slots": [{"placement": name} for name in placements * 2]}
    decisions = worker_pool.http.post("/choose/batch", json=body).json()["decisions"]
    assert [decision["campaign"] for decision in decisions].count(campaign) == 2


@pytest.mark.parametrize("features", [[], ["topic"]])
def test_frequencies_match_probabilities(worker_pool, features):
    """Each ad's inverse probabilities sum to the request count, within sampling error."""
    ads = {"own": {"min_share": 0.2}, "house": {"fallback": True}}
    placement = worker_pool.create_placement(ads, holdout=0.3, features=features)
    create_campaign(worker_pool, [placement], cpm=1, targeting={"topic": ["a"]})
    flight = {"starts_at": format_time(time.time()), "ends_at": format_time(time.time() + 3600)}
    create_campaign(worker_pool, [placement], impressions=10**7, **flight)

    async def choose_ad(post, _):
        return await post("/choose", {"placement": placement, "context": {"topic": "a"}})

    sums, variances = Counter(), Counter()
    for decision in worker_pool.run_concurrent_requests(choose_ad, 3000, concurrency=32):
        sums[decision["ad_id"]] += 1 / decision["probability"]
        variances[decision["ad_id"]] += (1 - decision["probability"]) / decision["probability"] ** 2
    assert len(sums) == 5
    for ad_id, total in sums.items():
        assert abs(total - 3000) < 4.5 * variances[ad_id] ** 0.5


@pytest.mark.anyio
async def test_creative_evidence_carries_over_to_another_placement(redis_server):
    async with open_engine(redis_server.url) as engine:
        for name, policy in ("busy", "uniform"), ("new", "auto"):
            await engine.catalog.set_placement(name, {"policy": policy, "ads": {"own": {}}}, True)
        fields = {"placements": ["busy"], "ads": {"good": {}, "poor": {}}}
        await engine.catalog.campaigns.set_campaign("c", fields, True)

        async def serve_ads(placement, count, is_clicked):
            request = ChooseRequest(placement=placement)
            pages = await asyncio.gather(*(engine.choose_ads([request]) for _ in range(count)))
            clicked = [each.id.decode() for [each] in pages if is_clicked(each)]
            await asyncio.gather(*(engine.record_feedback(each, 1.0) for each in clicked))
            return Counter(each.ad.ad_id for [each] in pages)

        rng = random.Random(1)
        await serve_ads("new", 200, lambda _: rng.random() < 0.1)
        await serve_ads("busy", 600, lambda each: each.ad.ad_id == "c.good" and rng.random() < 0.3)
        await engine.catalog.campaigns.set_campaign("c", {"placements": ["busy", "new"]}, False)
        assert (await serve_ads("new", 100, lambda _: False))["c.good"] > 90
