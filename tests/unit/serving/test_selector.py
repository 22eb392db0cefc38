"""Selection for whole batches, with no Redis."""

import random
from collections import Counter

import numpy as np
import pytest

from adbandit.errors import PolicyError
from adbandit.policies import Policy
from adbandit.policies.registry import attribute_to_policy, get_policy_classes
from adbandit.serving.features import NO_FEATURES
from tests.support.planning import build_job, build_placement, plan_batch, select_ad_ids

POLICIES = ["auto", "thompson", "ucb", "kl-ucb", "epsilon-greedy", "uniform", "etc:pulls=3"]


def build_ads(ad_ids, **fields):
    return dict.fromkeys(ad_ids, fields)


@pytest.fixture
def register_policy(monkeypatch):
    return lambda policy: monkeypatch.setitem(get_policy_classes(), policy.name, policy)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("ad_count", [6, 300])
def test_each_request_gets_an_ad_from_its_own_eligible_set(policy, ad_count):
    rng, ad_ids = random.Random(1), [f"ad{number}" for number in range(ad_count)]
    id_lists = [tuple(rng.sample(ad_ids[:6], rng.randrange(4))) for _ in range(200)]
    placement = build_placement(build_ads(ad_ids), policy=policy)
    pages = select_ad_ids(placement, [build_job(include=ids) for ids in id_lists])
    for [ad_id], ids in zip(pages, id_lists, strict=True):
        assert ad_id in ids if ids else ad_id is None


@pytest.mark.parametrize("policy", POLICIES)
def test_page_never_repeats_an_ad(policy):
    placement = build_placement(build_ads("abc"), policy=policy)
    for page in select_ad_ids(placement, [build_job(slot_count=4) for _ in range(20)]):
        assert (sorted(page[:3]), page[3]) == (["a", "b", "c"], None)


@pytest.mark.parametrize("policy", POLICIES)
def test_caps_count_earlier_decisions_of_the_batch(policy):
    ads = {"a": {"max_impressions": 7}, "b": {"daily_impressions": 3}, "house": {"fallback": True}}
    placement = build_placement(ads, {"a": {"served": 2}}, policy=policy)
    jobs = [build_job(exclude=("b",) if index % 2 else ()) for index in range(30)]
    counts = Counter(ad_id for [ad_id] in select_ad_ids(placement, jobs))
    assert counts == {"a": 5, "b": 3, "house": 22}


def test_ucb_counts_each_decision_before_the_next_across_distinct_sets():
    placement = build_placement(build_ads("abcd"), policy="ucb")
    jobs = [build_job(exclude=("a",)) for _ in range(30)] + [build_job() for _ in range(10)]
    ad_ids = [ad_id for [ad_id] in select_ad_ids(placement, jobs)]
    assert Counter(ad_ids[:30]) == {"b": 10, "c": 10, "d": 10}
    assert ad_ids[30:] == ["a"] * 10


def test_exploration_ends_after_exactly_the_configured_pulls():
    counters = {"b": {"explored": 2, "explored_reward": 1}}
    placement = build_placement(build_ads("abc"), counters, policy="etc:pulls=2")
    jobs = [build_job(exclude=("c",) if index < 5 else ()) for index in range(10)]
    assert [ad_id for [ad_id] in select_ad_ids(placement, jobs)] == list("aabbbccbbb")


def test_frequency_cap_counts_one_users_concurrent_requests():
    ads = {
        "capped": {"frequency_cap": {"impressions": 2, "per_s": 60}},
        "house": {"fallback": True},
    }
    jobs = [build_job(user=user) for user in ("ann", "ann", None, "ann", "bob")]
    users = {"ann": ("hash-a", b""), "bob": ("hash-b", b"")}
    pages = select_ad_ids(build_placement(ads), jobs, users=users)
    assert [ad_id for [ad_id] in pages] == ["capped", "capped", "house", "house", "capped"]


def test_holdout_and_minimum_share_apply_to_each_eligible_set():
    ads = {"best": {}, "guaranteed": {"min_share": 0.3}, "other": {}}
    counters = {ad_id: {"impressions": 1e4, "reward": 5e3 * (ad_id == "best")} for ad_id in ads}
    placement = build_placement(ads, counters, policy="ucb", holdout=0.3)
    eligible = np.array([[True, True, True], [True, False, True]])
    counts = placement.counters.build_counts(0, 0)
    probabilities = placement.sampler.get_probabilities(counts, 0, eligible, NO_FEATURES)
    assert probabilities == pytest.approx(np.array([[0.6, 0.3, 0.1], [0.85, 0, 0.15]]))


def test_user_policy_reads_context_and_ad_ids(register_policy):
    class MatchTopic(Policy):
        name = "match-topic"
        uses_context = True

        def probabilities(self, counts, eligible, rng):
            weights = np.isin(counts.ad_ids, counts.context["topic"]) * eligible
            return weights / weights.sum()

    register_policy(MatchTopic)
    placement = build_placement(build_ads(["go", "sql"]), policy="match-topic", features=["topic"])
    jobs = [build_job(context={"topic": topic}) for topic in ("SQL", ["rust", "go"], "sql")]
    assert select_ad_ids(placement, jobs) == [["sql"], ["go"], ["sql"]]


def test_user_policy_receives_one_eligible_set_at_a_time(register_policy):
    class FirstEligible(Policy):
        name = "first-eligible"

        def probabilities(self, counts, eligible, rng):
            return np.eye(len(eligible))[eligible.argmax()]

    register_policy(FirstEligible)
    placement = build_placement(build_ads("abc"), policy="first-eligible")
    jobs = [build_job(exclude=tuple(ids)) for ids in ("", "a", "ab", "a")]
    assert select_ad_ids(placement, jobs) == [["a"], ["b"], ["c"], ["b"]]


def test_user_policy_errors_name_the_policy(register_policy):
    class Broken(Policy):
        name = "broken"
        raises: bool

        def probabilities(self, counts, eligible, rng):
            return 1 / 0 if self.raises else np.full(len(eligible), 1 / len(eligible))

    register_policy(Broken)
    placement = build_placement(build_ads("ab"), policy="broken:raises=false")
    with pytest.raises(PolicyError, match=r'policy "broken".*0 for ineligible ads'):
        plan_batch(placement, [build_job(exclude=("a",))])
    with pytest.raises(ZeroDivisionError) as raised:
        plan_batch(build_placement(build_ads("ab"), policy="broken:raises=true"), [build_job()])
    message = str(attribute_to_policy(raised.value))
    assert 'policy "broken" raised ZeroDivisionError in test_selector.py' in message
