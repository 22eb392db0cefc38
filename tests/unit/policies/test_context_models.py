"""The `ContextModel` contract, for every built-in contextual policy."""

import tracemalloc

import numpy as np
import pytest

from adbandit.policies import make_policy
from adbandit.policies.linucb import LinUcb
from adbandit.policies.vocabulary import tokenize_contexts
from tests.support.context_models import ModelDriver

TOPICS = ["a", "b", "c"]
TOPIC_CONTEXTS = [{"topic": [topic], "device": ["x"]} for topic in TOPICS]


@pytest.fixture(params=["auto", "linucb"])
def driver(request):
    policy = make_policy("auto") if request.param == "auto" else LinUcb(alpha=0.1)
    return ModelDriver(policy, ["topic", "device"], 3)


def train_on_topics(driver, rng=None, build_extra=lambda rng: {}, batch_count=12):
    """Serve ads at random. Ad `i` has a CTR of 20% for topic `i` and 5% for the other topics."""
    rng = rng or np.random.default_rng(1)
    for _ in range(batch_count):
        topics, ads = rng.integers(3, size=(2, 600))
        contexts = [
            {"topic": [TOPICS[topic]], "device": ["xy"[device]]} | build_extra(rng)
            for topic, device in zip(topics, rng.integers(2, size=600), strict=True)
        ]
        driver.observe(contexts, ads, 1, 0)
        clicked = np.flatnonzero(rng.random(600) < np.where(topics == ads, 0.2, 0.05))
        driver.observe([contexts[row] for row in clicked], ads[clicked], 0, 1)
        driver.refresh()


def find_leaders(driver, contexts=TOPIC_CONTEXTS, **arguments):
    return driver.compute_probabilities(contexts, **arguments).argmax(axis=1).tolist()


def test_new_model_splits_traffic_evenly(driver):
    assert driver.compute_probabilities([{}, *TOPIC_CONTEXTS]) == pytest.approx(
        np.full((4, 3), 1 / 3)
    )


def test_model_learns_the_rate_of_each_ad_in_each_context(driver):
    train_on_topics(driver)
    assert find_leaders(driver) == [0, 1, 2]
    assert driver.estimate_rates(TOPIC_CONTEXTS) == pytest.approx(0.05 + 0.15 * np.eye(3), abs=0.04)


def test_optimistic_rates_exceed_the_estimates_by_less_as_data_grows(driver):
    tokens, segments = tokenize_contexts(TOPIC_CONTEXTS)[0], np.zeros(3, int)
    bonuses = []
    for batch_count in (1, 12):
        train_on_topics(driver, batch_count=batch_count)
        optimistic = driver.model.estimate_optimistic_rates(tokens, segments, driver.counts)
        bonuses.append((optimistic - driver.estimate_rates(TOPIC_CONTEXTS)).mean())
    assert bonuses[0] > bonuses[1] > 0


def test_probabilities_cover_only_the_eligible_ads_of_each_row(driver):
    train_on_topics(driver)
    eligible = ~np.eye(3, dtype=bool)
    probabilities = driver.compute_probabilities(TOPIC_CONTEXTS, eligible)
    assert (probabilities[~eligible] == 0).all()
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-12)


def test_value_outweighs_rate(driver):
    train_on_topics(driver)
    driver.counts.value[1] = 10
    driver.refresh()
    assert find_leaders(driver) == [1, 1, 1]


def test_token_order_padding_and_unknown_values_do_not_matter(driver):
    train_on_topics(driver)
    rates = driver.estimate_rates(
        [{"topic": ["a"], "device": ["x"]}, {"device": ["x"], "topic": ["new", "a"]}]
    )
    assert rates[0] == pytest.approx(rates[1])


def test_loaded_model_continues_like_the_original(driver):
    train_on_topics(driver, batch_count=3)
    driver.observe(TOPIC_CONTEXTS, 0, 1, 1)  # still buffered when the model is stored
    copy = ModelDriver(driver.policy, ["topic", "device"], 3)
    copy.model, copy.now = driver.policy.make_context_model(), driver.now
    assert copy.model.load_bytes(driver.model.to_bytes())
    for field in ("impressions", "reward", "clicks"):
        getattr(copy.counts, field)[:] = getattr(driver.counts, field)
    for each in (driver, copy):
        train_on_topics(each, np.random.default_rng(2), batch_count=2)
    expected = driver.estimate_rates(TOPIC_CONTEXTS)
    assert copy.estimate_rates(TOPIC_CONTEXTS) == pytest.approx(expected, rel=1e-5)


def test_state_of_another_policy_is_not_loaded():
    stored = ModelDriver(LinUcb(), ["topic"], 3).model.to_bytes()
    assert not make_policy("auto").make_context_model().load_bytes(stored)


def test_learning_follows_ad_numbers_when_ads_change(driver):
    train_on_topics(driver)
    driver.configure(["topic", "device"], [2, 7, 0])
    assert find_leaders(driver, TOPIC_CONTEXTS[::2], eligible=np.array([1, 0, 1], bool)) == [2, 0]
    assert find_leaders(driver, TOPIC_CONTEXTS[1:2]) == [1]  # the new ad is explored


def test_model_stays_bounded_when_the_ads_multiply(driver):
    driver.configure(["topic", "device", "page"], range(3))
    train_on_topics(driver, build_extra=lambda rng: {"page": [str(rng.integers(200))]})
    tracemalloc.start()
    driver.configure(["topic", "device", "page"], range(10_000))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6
    assert driver.compute_probabilities(TOPIC_CONTEXTS).sum(axis=1) == pytest.approx(1)


def test_placement_may_have_no_ads(driver):
    train_on_topics(driver, batch_count=2)
    driver.configure(["topic"], [])
    assert driver.model.describe_features(driver.counts) == []
    driver.configure(["topic"], [5, 6])
    assert driver.compute_probabilities(TOPIC_CONTEXTS) == pytest.approx(np.full((3, 2), 0.5))


@pytest.mark.parametrize("features", [["topic"], ["new", "device", "topic"]])
def test_learning_survives_a_change_of_features(driver, features):
    train_on_topics(driver)
    driver.configure(features, range(3))
    assert driver.estimate_rates(TOPIC_CONTEXTS) == pytest.approx(0.05 + 0.15 * np.eye(3), abs=0.04)


def test_removing_the_only_relevant_feature_restores_the_mean_rates(driver):
    train_on_topics(driver)
    driver.configure(["device"], range(3))
    assert driver.estimate_rates(TOPIC_CONTEXTS) == pytest.approx(np.full((3, 3), 0.1), abs=0.02)


def test_model_starts_from_counts_that_predate_the_features(driver):
    driver.counts.impressions[:], driver.counts.reward[:] = 50_000, [500, 1000, 400]
    driver.counts.clicks[:] = driver.counts.reward
    driver.model = driver.policy.make_context_model()
    driver.configure(["topic"], range(3))
    assert find_leaders(driver) == [1, 1, 1]
    assert driver.estimate_rates([{}])[0] == pytest.approx([0.01, 0.02, 0.008], rel=0.02)


def test_segment_is_learned_as_a_feature(driver):
    rng = np.random.default_rng(1)
    for _ in range(10):
        for segment in range(3):
            ads = rng.integers(3, size=200)
            rewards = rng.random(200) < np.where(ads == segment, 0.2, 0.05)
            driver.observe([{}] * 200, ads, 1, rewards, segment)
        driver.refresh()
    assert [find_leaders(driver, [{}], segment=segment) for segment in range(3)] == [[0], [1], [2]]


def test_each_value_of_a_list_contributes(driver):
    rng = np.random.default_rng(1)
    for _ in range(12):
        has_topic, ads = rng.random((600, 3)) < 0.4, rng.integers(3, size=600)
        contexts = [{"topic": np.array(TOPICS)[row].tolist()} for row in has_topic]
        ctr = np.where(has_topic[np.arange(600), ads], 0.2, 0.05)
        driver.observe(contexts, ads, 1, rng.random(600) < ctr)
        driver.refresh()
    rates = driver.estimate_rates([{"topic": ["a", "c"]}, {"topic": ["b", "c"]}])
    assert rates == pytest.approx(np.array([[0.2, 0.05, 0.2], [0.05, 0.2, 0.2]]), abs=0.05)


def test_feature_with_unique_values_does_not_spoil_the_others(driver):
    driver.configure(["page", "topic", "device"], range(3))
    train_on_topics(driver, build_extra=lambda rng: {"page": [str(rng.integers(10**6))]})
    assert find_leaders(driver) == [0, 1, 2]
    assert driver.model.vocabulary.column_count <= 300


def test_description_names_the_relevant_feature_and_its_leaders(driver):
    train_on_topics(driver)
    topic, device = driver.model.describe_features(driver.counts)
    assert (topic["feature"], device["feature"]) == ("topic", "device")
    assert topic["gain"] == pytest.approx(1.0, abs=0.3)  # 20% against 10%
    assert device["gain"] < 0.1
    assert {each["value"]: each["ad"] for each in topic["values"]} == {"a": 0, "b": 1, "c": 2}
    assert [each["share"] for each in topic["values"]] == pytest.approx([1 / 3] * 3, abs=0.03)


def test_description_is_stable_during_a_burst_of_clicks(driver):
    train_on_topics(driver)
    for _ in range(3):
        driver.observe(TOPIC_CONTEXTS * 10, [0, 1, 2] * 10, 1, 1)
        driver.refresh()
    topic, _ = driver.model.describe_features(driver.counts)
    assert [each["estimate"] for each in topic["values"]] == pytest.approx([0.22] * 3, abs=0.05)


def test_refresh_is_due_after_a_second_or_after_growth(driver):
    train_on_topics(driver, batch_count=1)
    assert not driver.model.is_refresh_due(driver.now + 0.9)
    assert driver.model.is_refresh_due(driver.now + 1)
    driver.observe(TOPIC_CONTEXTS * 100, 0, 1, 0)
    assert driver.model.is_refresh_due(driver.now)
