"""Policies learn over HTTP, despite missing feedback, delayed clicks and new ads."""

import heapq
import random
import time
from collections import Counter

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from adbandit.offline.simulate import simulate

LEARNING_POLICIES = ["ucb", "lcb", "kl-ucb", "thompson", "auto", "epsilon-greedy"]


def generate_traffic(worker_pool, placement, ctr, request_count, concurrency=16, seed=0):
    rng = random.Random(seed)

    async def simulate_visitor(post, _):
        decision = await post("/choose", {"placement": placement})
        if rng.random() < ctr.get(decision["ad_id"], 0):
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return decision["ad_id"]

    return Counter(
        worker_pool.run_concurrent_requests(simulate_visitor, request_count, concurrency)
    )


def test_impression_without_feedback_counts_as_no_click(worker_pool):
    placement = worker_pool.create_placement(["only"])
    decisions = worker_pool.run_concurrent_requests(
        lambda post, _: post("/choose", {"placement": placement}), 1000
    )
    for decision in decisions[:10]:
        worker_pool.send_feedback(decision)
    assert worker_pool.get_counts(placement, "mean") == {"only": 0.01}


@pytest.mark.parametrize("policy", LEARNING_POLICIES)
def test_every_ad_gets_traffic_while_clicks_are_pending(worker_pool, policy):
    ads = [f"ad{index}" for index in range(10)]
    impressions = generate_traffic(
        worker_pool, worker_pool.create_placement(ads, policy=policy), {}, 2000, concurrency=128
    )
    assert impressions.keys() == set(ads)
    assert policy == "epsilon-greedy" or min(impressions.values()) > 50


@pytest.mark.parametrize("policy", ["ucb", "thompson", "auto"])
def test_best_ad_leads_and_is_overtaken_by_a_better_new_ad(worker_pool, policy):
    placement, ctr = (
        worker_pool.create_placement(["poor", "good"], policy=policy),
        {"poor": 0.01, "good": 0.1},
    )
    impressions = generate_traffic(worker_pool, placement, ctr, 2500)
    assert impressions["good"] > 1.5 * impressions["poor"]

    worker_pool.http.put(f"/placements/{placement}/ads/new")
    assert generate_traffic(worker_pool, placement, ctr | {"new": 0.5}, 800)["new"] > 500


def test_index_of_unserved_ad_grows_with_total_impressions(worker_pool):
    placement = worker_pool.create_placement("ab", policy="ucb")
    worker_pool.choose_ad(placement, include=["a"])
    initial_index = worker_pool.get_counts(placement, "index")["a"]
    for _ in range(5):
        worker_pool.choose_ad(placement, include=["b"])
    assert worker_pool.get_counts(placement, "index")["a"] > initial_index


def test_draws_differ_between_requests_and_workers(worker_pool):
    placement = worker_pool.create_placement("abcdefgh", policy="uniform")
    sequences = {
        "".join(client.get(f"/choose?placement={placement}").json()["ad_id"] for _ in range(12))
        for client in worker_pool.clients
    }
    assert len(sequences) == 4
    assert all(len(set(sequence)) > 1 for sequence in sequences)


@pytest.mark.parametrize("policy", ["thompson", "auto", "epsilon-greedy"])
def test_ad_frequencies_match_returned_probabilities(worker_pool, policy):
    """With two ads, one response determines both probabilities."""
    placement, rng = worker_pool.create_placement("ab", policy=policy), random.Random(3)

    async def simulate_visitor(post, _):
        decision = await post("/choose", {"placement": placement})
        if rng.random() < 0.02:
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return decision["ad_id"] == "a", decision["probability"]

    is_ad_a, probabilities = np.array(
        worker_pool.run_concurrent_requests(simulate_visitor, 3000, concurrency=32)
    ).T
    probabilities_of_a = np.where(is_ad_a, probabilities, 1 - probabilities)
    for subset in (probabilities_of_a < 0.5, probabilities_of_a >= 0.5):
        expected = probabilities_of_a[subset]
        assert (
            abs(is_ad_a[subset].sum() - expected.sum())
            <= 5 * np.sqrt((expected * (1 - expected)).sum()) + 1
        )


def test_served_regret_matches_simulated_regret(worker_pool):
    """Clicks are delayed, and the best ad's CTR drops halfway."""
    rounds, refresh, rounds_per_hour, delay_s, runs = 3000, 20, 40, 1800, 8
    initial_ctr, final_ctr = [0.1, 0.4, 0.25], [0.1, 0.05, 0.25]
    placements = [worker_pool.create_placement("012", policy="auto") for _ in range(runs)]
    start, rng = (time.time() // 86_400 + 1) * 86_400, random.Random(5)
    regrets, pending_clicks = np.zeros(runs), []
    for first_round in range(0, rounds, refresh):
        now, ctr = (
            start + first_round * 3600 / rounds_per_hour,
            initial_ctr if first_round < rounds / 2 else final_ctr,
        )
        while pending_clicks and pending_clicks[0][0] <= now:
            arrival, decision_id = heapq.heappop(pending_clicks)
            worker_pool.set_clock(arrival)
            worker_pool.send_feedback({"decision_id": decision_id}).raise_for_status()
        worker_pool.set_clock(now)
        decisions = worker_pool.run_concurrent_requests(
            lambda post, index: post("/choose", {"placement": placements[index // refresh]}),
            runs * refresh,
            32,
        )
        for index, decision in enumerate(decisions):
            rate = ctr[int(decision["ad_id"])]
            regrets[index // refresh] += max(ctr) - rate
            if rng.random() < rate:
                arrival = now + rng.expovariate(1 / delay_s)
                heapq.heappush(pending_clicks, (arrival, decision["decision_id"]))

    scenario = {
        "rounds": rounds,
        "ctr": initial_ctr,
        "refresh": refresh,
        "rounds_per_hour": rounds_per_hour,
    }
    scenario |= {"click_delay_s": delay_s, "change": [{"at": rounds // 2, "ad": 1, "ctr": 0.05}]}
    simulated = simulate(scenario, ["auto"], 400, 1).results[0].regrets
    assert mannwhitneyu(regrets, simulated).pvalue > 1e-4  # a rank test: regret is heavy-tailed
