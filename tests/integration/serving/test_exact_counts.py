"""Four concurrent workers neither lose nor duplicate an event."""

import asyncio
import random
from collections import Counter

import pytest

from tests.support.servers import ServerProcess

ADS = [f"ad{i}" for i in range(10)]


@pytest.mark.parametrize(
    ("policy", "decision_count"),
    [({"name": "etc", "pulls": 3000}, 100_000), ("ucb", 10_000), ("auto", 10_000)],
)
def test_concurrent_decisions_and_duplicate_clicks_are_counted_exactly(
    worker_pool, policy, decision_count
):
    placement, rng = worker_pool.create_placement(ADS, policy=policy), random.Random(1)

    async def simulate_visitor(post, _):
        decision = await post("/choose", {"placement": placement})
        clicked = rng.random() < 0.02 + 0.01 * ADS.index(decision["ad_id"])
        if clicked:
            body = {"decision_id": decision["decision_id"]}
            responses = await asyncio.gather(post("/feedback", body), post("/feedback", body))
            assert sorted(response["status"] for response in responses) == ["duplicate", "recorded"]
        return decision["decision_id"], decision["ad_id"], clicked

    outcomes = worker_pool.run_concurrent_requests(simulate_visitor, decision_count)

    assert len({decision_id for decision_id, _, _ in outcomes}) == decision_count
    assert Counter(worker_pool.get_counts(placement)) == Counter(ad for _, ad, _ in outcomes)
    assert Counter(worker_pool.get_counts(placement, "clicks")) == Counter(
        ad for _, ad, is_clicked in outcomes if is_clicked
    )
    if decision_count == 100_000:
        assert worker_pool.get_counts(placement, "explored") == dict.fromkeys(ADS, 3000)


@pytest.mark.parametrize("pulls", [1, 7, 150])
def test_etc_serves_each_ad_exactly_n_times_before_committing(worker_pool, pulls):
    placement = worker_pool.create_placement(ADS, policy={"name": "etc", "pulls": pulls})
    worker_pool.run_concurrent_requests(
        lambda post, _: post("/choose", {"placement": placement}), 10 * pulls + 500
    )
    assert sorted(worker_pool.get_counts(placement).values()) == [pulls] * 9 + [pulls + 500]


def test_full_restart_preserves_counts_and_deduplication(tmp_path):
    with ServerProcess("--data", tmp_path, "--demo", workers=2) as server:
        decisions = [server.http.get("/choose?placement=etc").json() for _ in range(50)]
        clicked, unclicked = (
            {"decision_id": decision["decision_id"]} for decision in decisions[:2]
        )
        server.http.post("/feedback", json=clicked | {"reward": 0.3})
        before = server.http.get("/placements/etc/stats").json()
    with ServerProcess("--data", tmp_path, "--demo") as restarted_server:
        assert restarted_server.http.get("/placements/etc/stats").json() == before
        assert (before["impressions"], before["clicks"]) == (50, 1)
        assert restarted_server.http.post("/feedback", json=clicked).json() == {
            "status": "duplicate"
        }
        assert restarted_server.http.post("/feedback", json=unclicked).json() == {
            "status": "recorded"
        }
