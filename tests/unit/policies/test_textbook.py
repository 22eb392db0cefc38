"""The textbook policies match scalar implementations of their definitions."""

import random
from collections import Counter
from math import inf, log, sqrt

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import rel_entr

from adbandit.errors import InvalidInputError
from adbandit.policies import Exploration, make_policy
from tests.support.policies import assert_frequencies, build_counts


def compute_ucb_index(n, reward, t, k, horizon=None, delta=0.05):
    return reward / n + sqrt(log(k * (horizon or t + 1) / delta) / n) if n else inf


def compute_lcb_index(n, reward, t, k, horizon=None):
    loss = 1 - reward / n if n else 0
    return 1 - (loss - 2 * sqrt(log(horizon or t + 1) / (n + 1)))


def compute_kl_ucb_index(n, reward, t, k):
    def compute_excess(q):
        return n * (rel_entr(reward / n, q) + rel_entr(1 - reward / n, 1 - q)) - log(t + 1)

    if not n:
        return inf
    return (
        1.0
        if reward == n or compute_excess(1 - 1e-15) < 0
        else brentq(compute_excess, reward / n, 1 - 1e-15)
    )


INDEXES = {
    "ucb": compute_ucb_index,
    "ucb:horizon=5000,delta=0.1": lambda *state: compute_ucb_index(*state, 5000, 0.1),
    "lcb": compute_lcb_index,
    "lcb:horizon=5000": lambda *state: compute_lcb_index(*state, 5000),
    "kl-ucb": compute_kl_ucb_index,
}


def distribute_over_best(scores, eligible):
    max_score = max(
        score for score, is_eligible in zip(scores, eligible, strict=True) if is_eligible
    )
    best = [
        is_eligible and score == max_score
        for score, is_eligible in zip(scores, eligible, strict=True)
    ]
    return [is_best / sum(best) for is_best in best]


def generate_states(count):
    """Small counts, so that ties and ads without impressions are common."""
    rng = random.Random(1)
    for _ in range(count):
        ads = rng.randint(2, 6)
        impressions = [rng.choice([0, 3, 3, 3, 10, 10, 500]) for _ in range(ads)]
        reward = [rng.choice([0, 0, 0.25, 0.5]) * n for n in impressions]
        value = [rng.choice([1, 1, 1, 2.5]) for _ in range(ads)]
        yield impressions, reward, value, [True] + [rng.random() < 0.8 for _ in range(ads - 1)]


def compute_expected_scores(spec, impressions, reward, value, t):
    index = INDEXES[spec]
    return [
        v * index(n, r, t, len(impressions))
        for n, r, v in zip(impressions, reward, value, strict=True)
    ]


@pytest.mark.parametrize("spec", INDEXES)
def test_index_policy_selects_highest_index(spec):
    for impressions, reward, value, eligible in generate_states(200):
        counts, policy = build_counts(impressions, reward, value), make_policy(spec)
        scores = compute_expected_scores(spec, impressions, reward, value, sum(impressions))
        assert policy.describe(counts)["index"] == pytest.approx(scores, rel=1e-7)
        actual = policy.probabilities(counts, np.array(eligible), np.random.default_rng(1))
        assert actual == pytest.approx(distribute_over_best(scores, eligible))


def test_kl_ucb_is_accurate_from_one_to_a_billion_impressions():
    for n in (1, 2, 7, 100, 10**4, 10**9):
        for mean in (0, 1e-4, 0.02, 0.5, 0.9, 0.999, 1):
            for t in (n, 1000 * n):
                actual = make_policy("kl-ucb").index(np.array([n]), np.array([n * mean]), t, 2)
                assert actual[0] == pytest.approx(compute_kl_ucb_index(n, n * mean, t, 2), rel=1e-6)


@pytest.mark.parametrize("spec", INDEXES)
@pytest.mark.parametrize("size", [1, 2, 5, 40])
def test_batch_matches_sequential_selection(spec, size):
    rng = np.random.default_rng(1)
    for impressions, reward, value, eligible in generate_states(25):
        counts = build_counts(impressions, reward, value)
        ads, probabilities = make_policy(spec).draw(counts, np.array(eligible), size, rng)
        t = sum(impressions) + size - 1  # a batch uses the round number of its last request
        assert len(ads) == size
        for ad, probability in zip(ads, probabilities, strict=True):
            expected = distribute_over_best(
                compute_expected_scores(spec, impressions, reward, value, t), eligible
            )
            assert probability == pytest.approx(expected[ad])
            impressions[ad] += 1


@pytest.mark.parametrize("spec", INDEXES)
def test_batch_with_distinct_eligible_sets_matches_sequential_selection(spec):
    rng, size = np.random.default_rng(1), 30
    for impressions, reward, value, _ in generate_states(25):
        masks = rng.random((size, len(value))) < 0.6
        masks[np.arange(size), rng.integers(len(value), size=size)] = True
        counts, t = build_counts(impressions, reward, value), sum(impressions) + size - 1
        ads, probabilities = make_policy(spec).draw(counts, masks, size, rng)
        for ad, probability, mask in zip(ads, probabilities, masks, strict=True):
            scores = compute_expected_scores(spec, impressions, reward, value, t)
            assert probability == pytest.approx(distribute_over_best(scores, mask)[ad])
            impressions[ad] += 1


def test_etc_with_distinct_eligible_sets_explores_before_it_commits():
    rng, policy = np.random.default_rng(1), make_policy("etc:pulls=3")
    counts, explored = build_counts([0] * 4, [0] * 4), np.zeros(4)
    counts.exploration = Exploration(
        3, explored.copy(), np.zeros(4), np.array([0.2, 0.9, 0.5, 0.1])
    )
    masks = (rng.random((40, 4)) < 0.6) | np.eye(4, dtype=bool)[rng.integers(4, size=40)]
    for ad, probability, mask in zip(*policy.draw(counts, masks, 40, rng), masks, strict=True):
        is_exploring = (mask & (explored < 3)).any()
        scores = -explored if is_exploring else counts.exploration.order
        assert probability == pytest.approx(distribute_over_best(scores, mask)[ad])
        explored[ad] += 1


def test_ties_within_a_batch_are_uniform():
    counts, rng = build_counts([5, 5, 5, 9], [0, 0, 0, 0]), np.random.default_rng(1)
    batches = [tuple(make_policy("ucb").draw(counts, counts.live, 2, rng)[0]) for _ in range(3000)]
    orders = Counter(batches)
    assert set(orders) == {(a, b) for a in range(3) for b in range(3) if a != b}
    assert all(400 < count < 600 for count in orders.values())


@pytest.mark.parametrize(
    ("spec", "epsilon"),
    [
        ("epsilon-greedy", lambda k: 0.1),
        ("epsilon-greedy:epsilon=0", lambda k: 0),
        ("epsilon-greedy:horizon=1000", lambda k: (k / 1000) ** (1 / 3)),
        ("uniform", lambda k: 1),
    ],
)
def test_epsilon_greedy_mixes_uniform_with_best_mean(spec, epsilon):
    for impressions, reward, value, eligible in generate_states(100):
        means = [
            v * r / n if n else inf for n, r, v in zip(impressions, reward, value, strict=True)
        ]
        rate, best = epsilon(len(impressions)), distribute_over_best(means, eligible)
        uniform = [is_eligible / sum(eligible) for is_eligible in eligible]
        counts = build_counts(impressions, reward, value)
        actual = make_policy(spec).probabilities(counts, np.array(eligible), None)
        assert actual == pytest.approx(rate * np.array(uniform) + (1 - rate) * np.array(best))


@pytest.mark.parametrize(
    ("spec", "ads", "pulls"),
    [
        ("greedy", 5, 1),
        ("etc:pulls=500", 5, 500),
        ("etc:horizon=8000", 8, 100),  # 1000^(2/3), exactly
        ("etc:horizon=10000,delta=0.05", 2, 285),  # (2500·sqrt(ln 40))^(2/3) = 284.6
        ("etc:horizon=3", 10, 1),
    ],
)
def test_exploration_pulls_match_formula(spec, ads, pulls):
    assert make_policy(spec).exploration_pulls(ads) == pulls


def test_etc_explores_round_robin_then_commits():
    counts, rng = build_counts([900, 3, 1], [900, 1, 0]), np.random.default_rng(1)
    explored, explored_reward = np.array([3.0, 2, 0]), np.array([1.0, 2, 0])
    counts.exploration = Exploration(3, explored, explored_reward, np.array([0.9, 0.1, 0.5]))
    policy = make_policy("etc:pulls=3")
    assert policy.probabilities(counts, counts.live, rng).tolist() == [0, 0, 1]
    ads, probabilities = policy.draw(counts, counts.live, 7, rng)
    assert ads[:2].tolist() == [2, 2] and set(ads[2:4]) == {1, 2} and ads[4:].tolist() == [1] * 3
    assert probabilities.tolist() == [1, 1, 0.5, 1, 1, 1, 1]

    explored[:], explored_reward[:] = 3, (1, 2, 2)  # a tie, broken by `Exploration.order`
    assert policy.probabilities(counts, counts.live, rng).tolist() == [0, 0, 1]


@pytest.mark.parametrize("spec", ["ucb", "kl-ucb", "epsilon-greedy", "thompson", "auto"])
def test_pick_frequencies_match_probabilities(spec):
    impressions, reward = [[40, 40, 40, 90, 40]], [[8, 8, 8, 6, 30]]
    eligible, rng = np.array([True, True, True, True, False]), np.random.default_rng(1)
    policy, single, repeated = (
        make_policy(spec),
        build_counts(impressions, reward),
        build_counts([impressions] * 9000, [reward] * 9000),
    )
    single.memory, repeated.memory = policy.remember(single, 0), policy.remember(repeated, 0)
    assert_frequencies(
        policy.pick(repeated, eligible, rng), policy.probabilities(single, eligible, rng)[0]
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ucb:delta=2", "delta"),
        ("ucb:horizon=ten", "horizon"),
        ("auto:speed=1", "speed: unknown field"),
        ("epsilon-greedy:epsilon=0.1,horizon=9", "epsilon or horizon"),
        ({"name": "etc", "pulls": 0}, "pulls"),
        ("tompson", "thompson"),
    ],
)
def test_invalid_setting_error_names_the_field(spec, message):
    with pytest.raises(InvalidInputError, match=message):
        make_policy(spec)
