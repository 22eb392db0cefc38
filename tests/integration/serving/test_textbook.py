"""Sequential requests across workers match a reference implementation of each policy."""

import math
import random
from statistics import fmean

import pytest

CTR = {"a": 0.2, "b": 0.5, "c": 0.6, "d": 0.55}
AD_COUNT = len(CTR)


def distribute_over_best(scores):
    max_score = max(scores.values())
    best = [ad for ad, score in scores.items() if score == max_score or max_score - score < 1e-12]
    return dict.fromkeys(best, 1 / len(best))


def compute_ucb(history, horizon=None, delta=0.05):
    log_term = math.log(AD_COUNT * (horizon or sum(map(len, history.values())) + 1) / delta)
    return distribute_over_best(
        {
            ad: fmean(rewards) + math.sqrt(log_term / len(rewards)) if rewards else math.inf
            for ad, rewards in history.items()
        }
    )


def compute_lcb(history, horizon=None):
    log_term = math.log(horizon or sum(map(len, history.values())) + 1)
    losses = {ad: 1 - fmean(rewards) if rewards else 0 for ad, rewards in history.items()}
    return distribute_over_best(
        {
            ad: -(losses[ad] - 2 * math.sqrt(log_term / (len(rewards) + 1)))
            for ad, rewards in history.items()
        }
    )


def compute_etc(history, pulls):
    if any(len(rewards) < pulls for rewards in history.values()):
        return distribute_over_best({ad: -len(rewards) for ad, rewards in history.items()})
    return dict.fromkeys(
        distribute_over_best({ad: fmean(rewards[:pulls]) for ad, rewards in history.items()}), 1
    )


def compute_epsilon_greedy(history, epsilon):
    best = distribute_over_best(
        {ad: fmean(rewards) if rewards else math.inf for ad, rewards in history.items()}
    )
    return {ad: epsilon / AD_COUNT + (1 - epsilon) * best.get(ad, 0) for ad in history}


CASES = [
    ("ucb", compute_ucb),
    ({"name": "ucb", "horizon": 500, "delta": 0.2}, lambda history: compute_ucb(history, 500, 0.2)),
    ("lcb", compute_lcb),
    ({"name": "lcb", "horizon": 500}, lambda history: compute_lcb(history, 500)),
    ({"name": "etc", "pulls": 12}, lambda history: compute_etc(history, 12)),
    ({"name": "etc", "horizon": 256}, lambda history: compute_etc(history, 16)),  # (256 / 4)^(2/3)
    (
        {"name": "etc", "horizon": 400, "delta": 0.1},
        lambda history: compute_etc(history, 21),
    ),  # 96.03^(2/3) = 20.97
    ("greedy", lambda history: compute_etc(history, 1)),
    ("epsilon-greedy", lambda history: compute_epsilon_greedy(history, 0.1)),
    (
        {"name": "epsilon-greedy", "horizon": 108},
        lambda history: compute_epsilon_greedy(history, 1 / 3),
    ),
    ("uniform", lambda history: dict.fromkeys(history, 1 / AD_COUNT)),
]


@pytest.mark.parametrize(
    ("policy", "compute_expected"), CASES, ids=[str(case[0]) for case in CASES]
)
def test_decisions_match_reference_implementation(worker_pool, policy, compute_expected):
    rng = random.Random(7)
    placement = worker_pool.create_placement(list(CTR), policy=policy)
    history, pending_clicks = {ad: [] for ad in CTR}, []
    for _ in range(160):
        expected, decision = compute_expected(history), worker_pool.choose_ad(placement)
        ad = decision["ad_id"]
        assert decision["probability"] == pytest.approx(expected.get(ad))
        if rng.random() < CTR[ad]:
            pending_clicks.append((decision, len(history[ad]), rng.choice([1, 0.5, 0.25, 0.875])))
        history[ad].append(0)
        while pending_clicks and rng.random() < 0.35:
            clicked, index, reward = pending_clicks.pop(rng.randrange(len(pending_clicks)))
            assert worker_pool.send_feedback(clicked, reward).json() == {"status": "recorded"}
            history[clicked["ad_id"]][index] = reward
    assert worker_pool.get_counts(placement, "reward") == {
        ad: sum(rewards) for ad, rewards in history.items()
    }


def choose_ads(worker_pool, placement, request_count):
    return [worker_pool.choose_ad(placement) for _ in range(request_count)]


def test_tied_commitment_is_identical_on_all_workers(worker_pool):
    placement = worker_pool.create_placement("abcdef", policy="greedy")
    committed = choose_ads(worker_pool, placement, 26)[6:]
    assert {decision["ad_id"] for decision in committed} == {
        worker_pool.get_stats(placement)["committed"]
    }


def test_ad_added_later_gets_the_same_pulls_and_can_win(worker_pool):
    placement = worker_pool.create_placement(
        "ab", policy={"name": "etc", "horizon": 16}
    )  # N = 8^(2/3) = 4
    choose_ads(worker_pool, placement, 12)
    worker_pool.http.put(f"/placements/{placement}/ads/c")  # a recomputed N would still be 4
    worker_pool.http.put(f"/placements/{placement}/ads/d")  # now it would be 3
    new_ad_decisions = choose_ads(worker_pool, placement, 8)
    assert sorted(decision["ad_id"] for decision in new_ad_decisions) == list("ccccdddd")
    worker_pool.send_feedback(new_ad_decisions[0])
    assert worker_pool.choose_ad(placement)["ad_id"] == new_ad_decisions[0]["ad_id"]


def test_only_changed_settings_restart_exploration(worker_pool):
    placement = worker_pool.create_placement("ab", policy={"name": "etc", "pulls": 2})
    old_decisions = choose_ads(worker_pool, placement, 6)
    worker_pool.http.put(f"/placements/{placement}", json={"policy": "etc:pulls=2"})
    assert worker_pool.get_stats(placement)["phase"] == "commit"

    worker_pool.http.put(f"/placements/{placement}", json={"policy": {"name": "etc", "pulls": 3}})
    new_decisions = choose_ads(worker_pool, placement, 6)
    assert sorted(decision["ad_id"] for decision in new_decisions) == list("aaabbb")
    worker_pool.send_feedback(
        next(decision for decision in old_decisions if decision["ad_id"] == "a")
    )
    worker_pool.send_feedback(
        next(decision for decision in new_decisions if decision["ad_id"] == "b"), 0.1
    )
    stats = worker_pool.get_stats(placement)
    assert (stats["committed"], stats["impressions"], stats["clicks"]) == ("b", 12, 2)
