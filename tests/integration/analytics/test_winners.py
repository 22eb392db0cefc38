"""The `winner` and `lift` fields of the stats endpoint."""

import random

import pytest

from tests.support.servers import run_cli
from tests.support.traffic import generate_impressions, get_future_hour


@pytest.mark.parametrize("policy", ["uniform", "auto", "ucb", {"name": "etc", "pulls": 150}])
def test_winner_is_declared_within_current_hour_and_cleared_by_reset(worker_pool, policy):
    worker_pool.set_clock(get_future_hour(1))
    placement = worker_pool.create_placement(["a", "b"], policy=policy)
    generate_impressions(worker_pool, placement, "a", 10, 4)
    generate_impressions(worker_pool, placement, "b", 10, 0)
    assert worker_pool.get_stats(placement)["winner"] is None
    generate_impressions(worker_pool, placement, "a", 140, 56)
    generate_impressions(worker_pool, placement, "b", 140, 14)
    assert worker_pool.get_stats(placement)["winner"] == "a"
    worker_pool.http.post(f"/placements/{placement}/reset")
    assert worker_pool.get_stats(placement)["winner"] is None


def test_larger_share_of_high_ctr_hour_does_not_make_a_winner(worker_pool):
    placement = worker_pool.create_placement(["a", "b"])
    for hour, ctr_percent, split in ((1, 50, (400, 40)), (2, 5, (40, 400))):
        worker_pool.set_clock(get_future_hour(hour))
        for ad, impressions in zip("ab", split, strict=True):
            generate_impressions(
                worker_pool, placement, ad, impressions, impressions * ctr_percent // 100
            )
    stats = worker_pool.get_stats(placement)
    assert stats["ads"][0]["interval"][0] > stats["ads"][1]["interval"][1]
    assert stats["winner"] is None


def test_new_ad_does_not_lose_while_its_clicks_may_be_delayed(worker_pool):
    placement = worker_pool.create_placement(["old", "new"])
    start = get_future_hour(2) // 3600 * 3600
    worker_pool.set_clock(start + 600)
    request = {"placement": placement, "include": ["old"]}
    decisions = worker_pool.run_concurrent_requests(lambda post, _: post("/choose", request), 600)
    worker_pool.set_clock(start + 1200)
    worker_pool.run_concurrent_requests(
        lambda post, index: post("/feedback", {"decision_id": decisions[index]["decision_id"]}), 200
    )
    generate_impressions(worker_pool, placement, "new", 60)
    assert worker_pool.get_stats(placement)["winner"] is None
    worker_pool.set_clock(start + 3 * 3600)  # the delayed clicks are now overdue
    assert worker_pool.get_stats(placement)["winner"] == "old"


def test_winner_has_highest_expected_value_among_active_ads(worker_pool):
    worker_pool.set_clock(get_future_hour(1))
    later = {"starts_at": "2999-01-01"}
    placement = worker_pool.create_placement(
        {"a": {}, "b": {}, "house": {"fallback": True}, "later": later}
    )
    generate_impressions(worker_pool, placement, "a", 300, 150)
    generate_impressions(worker_pool, placement, "b", 300, 50)

    def get_winner_after_edit(ad, **fields):
        worker_pool.http.put(f"/placements/{placement}/ads/{ad}", json=fields).raise_for_status()
        return worker_pool.get_stats(placement)["winner"]

    assert get_winner_after_edit("b", value=1) == "a"
    assert get_winner_after_edit("b", value=3) is None
    assert get_winner_after_edit("b", value=10) == "b"
    assert get_winner_after_edit("new") is None
    assert get_winner_after_edit("new", paused=True) == "b"
    assert "winner: b" in run_cli("stats", placement, "--redis", worker_pool.redis_url).stdout
    assert get_winner_after_edit("a", paused=True) is None


def test_no_overall_winner_if_segment_winners_differ(worker_pool):
    worker_pool.set_clock(get_future_hour(1))
    placement = worker_pool.create_placement(["a", "b"], segments=["phone", "desk"])
    assert worker_pool.get_stats(placement)["winner"] is None
    generate_impressions(worker_pool, placement, "a", 400, 300, segment="phone")
    generate_impressions(worker_pool, placement, "b", 400, 20, segment="phone")
    assert worker_pool.get_stats(placement)["winner"] == "a"
    generate_impressions(worker_pool, placement, "a", 100, 2, segment="desk")
    generate_impressions(worker_pool, placement, "b", 100, 40, segment="desk")
    stats = worker_pool.get_stats(placement)
    assert [stats["segments"][name]["winner"] for name in ("phone", "desk")] == ["a", "b"]
    assert stats["winner"] is None


def test_lift_is_clicks_gained_over_uniform_split(worker_pool):
    placement, rng = worker_pool.create_placement(["good", "bad"], holdout=0.3), random.Random(1)
    assert worker_pool.get_stats(worker_pool.create_placement(["a"]))["lift"] is None
    assert worker_pool.get_stats(placement)["lift"]["interval"] == [0, 0]

    async def choose_and_click(post, _):
        decision = await post("/choose", {"placement": placement})
        if rng.random() < (0.6 if decision["ad_id"] == "good" else 0.1):
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return decision

    decisions = worker_pool.run_concurrent_requests(choose_and_click, 4000, 32)

    lift = worker_pool.get_stats(placement)["lift"]
    true_lift = sum(0.25 if decision["ad_id"] == "good" else -0.25 for decision in decisions)
    assert 0 < lift["interval"][0] < true_lift < lift["interval"][1]
    assert lift["extra_clicks"] == pytest.approx(true_lift, rel=0.35)
    assert lift["policy_impressions"] + lift["holdout_impressions"] == 4000
    assert min(decision["probability"] for decision in decisions) >= 0.15 - 1e-9


def test_full_holdout_has_zero_lift(worker_pool):
    placement = worker_pool.create_placement(["a", "b"], holdout=1)
    generate_impressions(worker_pool, placement, "a", 20, 10)
    lift = worker_pool.get_stats(placement)["lift"]
    assert (lift["extra_clicks"], lift["interval"]) == (0, [0, 0])
