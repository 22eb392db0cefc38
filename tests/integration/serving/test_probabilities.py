"""`probability` is the true propensity, with every rule applied."""

import math
import random
from collections import Counter, defaultdict

import pytest

MAX_Z_SCORE = 5  # workers are unseeded; the file's false positive rate is under 1 in 5,000


def assert_binomial_count(count, trials, probability):
    assert (
        abs(count - trials * probability)
        <= MAX_Z_SCORE * math.sqrt(trials * probability * (1 - probability)) + 1
    )


def test_probabilities_match_closed_form_values(worker_pool):
    """Ad a has a min_share of 0.6, and the second slot excludes the ad of the first."""
    ads = {"a": {"min_share": 0.6}, "b": {}, "c": {}, "d": {}, "exhausted": {"max_impressions": 0}}
    placement = worker_pool.create_placement(ads, policy="uniform")
    body = {"slots": [{"placement": placement}] * 2, "exclude": ["d"]}
    expected = {
        ("a", "b"): (0.6, 0.5),
        ("a", "c"): (0.6, 0.5),
        ("b", "a"): (0.2, 0.6),
        ("b", "c"): (0.2, 0.4),
        ("c", "a"): (0.2, 0.6),
        ("c", "b"): (0.2, 0.4),
    }
    drawn = Counter()
    for response in worker_pool.run_concurrent_requests(
        lambda post, _: post("/choose/batch", body), 3000
    ):
        pair = tuple(decision["ad_id"] for decision in response["decisions"])
        assert [decision["probability"] for decision in response["decisions"]] == pytest.approx(
            expected[pair]
        )
        drawn[pair] += 1
    for pair, (first, second) in expected.items():
        assert_binomial_count(drawn[pair], 3000, first * second)


@pytest.mark.parametrize("policy", ["auto", "thompson", "epsilon-greedy", "ucb", "etc:pulls=150"])
def test_inverse_propensities_are_unbiased_during_learning(worker_pool, policy):
    """For an ad that could be drawn, the mean of 1/probability if drawn, else 0, is exactly 1."""
    ctr = {"best": 0.3, "floor": 0.05, "poor": 0.02, "capped": 0.4, "rare": 0.3}
    ads = {ad: {} for ad in ctr} | {"floor": {"min_share": 0.25}}
    ads |= {"capped": {"max_impressions": 200}}
    ads |= {"rare": {"frequency_cap": {"impressions": 2, "per_s": 600}}}
    placement = worker_pool.create_placement(ads, policy=policy, holdout=0.4, segments=["x"])
    rng = random.Random(1)

    async def simulate_visitor(post, index):
        exclude = rng.sample(["best", "floor", "poor"], index % 2)
        body = {"slots": [{"placement": placement}] * 2, "exclude": exclude}
        body |= {"user": str(rng.randrange(400)), "segment": rng.choice("xy")}
        decisions = (await post("/choose/batch", body))["decisions"]
        for decision in decisions:
            if rng.random() < ctr[decision["ad_id"]]:
                await post("/feedback", {"decision_id": decision["decision_id"]})
        return exclude, decisions

    weights = defaultdict(list)
    for exclude, decisions in worker_pool.run_concurrent_requests(simulate_visitor, 2000):
        eligible_ads = {"best", "floor", "poor"} - set(exclude)
        for decision in decisions:
            drawn, probability = decision["ad_id"], decision["probability"]
            assert drawn in eligible_ads | {"capped", "rare"}
            assert (0.25 if drawn == "floor" else 0.4 / 5) - 1e-9 <= probability <= 1 + 1e-9
            for ad in eligible_ads:
                weights[ad].append((ad == drawn) / probability)
            eligible_ads -= {drawn}
    for ad, ad_weights in weights.items():
        standard_error = math.sqrt(sum((weight - 1) ** 2 for weight in ad_weights))
        assert abs(sum(ad_weights) - len(ad_weights)) < MAX_Z_SCORE * standard_error, ad
    assert worker_pool.get_counts(placement)["capped"] == 200


@pytest.mark.parametrize("policy", ["uniform", "thompson"])
def test_probabilities_are_unbiased_near_exhausted_caps(worker_pool, policy):
    """Twelve small caps are exhausted in each placement, so most draws are close to a cap."""
    ads = {f"capped{index}": {"max_impressions": 2 + index} for index in range(12)}
    ads |= {"open": {"min_share": 0.3}}
    placements = [worker_pool.create_placement(ads, policy=policy) for _ in range(25)]
    decisions = worker_pool.run_concurrent_requests(
        lambda post, index: post("/choose", {"placement": placements[index // 160]}), 4000
    )
    residuals = [
        (decision["ad_id"] == "open") / decision["probability"] - 1 for decision in decisions
    ]
    assert abs(sum(residuals)) < MAX_Z_SCORE * math.sqrt(
        sum(residual * residual for residual in residuals)
    )


def test_ucb_tie_has_uniform_probability(worker_pool):
    placement = worker_pool.create_placement(["a", "b", "c", "d", "e"], policy="ucb")
    body = {"slots": [{"placement": placement}] * 5, "exclude": ["e"]}
    decisions = worker_pool.http.post("/choose/batch", json=body).json()["decisions"]
    assert [decision.get("probability") for decision in decisions] == [1 / 4, 1 / 3, 1 / 2, 1, None]


def test_min_share_and_holdout_apply_after_commit(worker_pool):
    placement = worker_pool.create_placement(["winner", "guaranteed", "c", "d"], policy="greedy")
    for decision in [worker_pool.choose_ad(placement) for _ in range(4)]:
        worker_pool.send_feedback(decision, int(decision["ad_id"] == "winner"))
    rules = {"holdout": 0.2, "ads": {"guaranteed": {"min_share": 0.3}}}
    worker_pool.http.patch(f"/placements/{placement}", json=rules).raise_for_status()
    expected = {"winner": 0.6, "guaranteed": 0.3, "c": 0.05, "d": 0.05}

    decisions = worker_pool.run_concurrent_requests(
        lambda post, _: post("/choose", {"placement": placement}), 3000
    )

    assert all(
        decision["probability"] == pytest.approx(expected[decision["ad_id"]])
        for decision in decisions
    )
    for ad, probability in expected.items():
        assert_binomial_count(
            sum(decision["ad_id"] == ad for decision in decisions), 3000, probability
        )
    explained = worker_pool.http.get(f"/placements/{placement}/explain").json()["ads"]
    assert {ad["ad_id"]: ad["probability"] for ad in explained} == pytest.approx(expected)
