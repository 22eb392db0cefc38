from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import nbinom

from adbandit.domain.settings import DEFAULT_POLICY
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.scenario import Scenario
from adbandit.policies import Memory, make_policy
from adbandit.policies.auto.gamma import compute_log_likelihood
from adbandit.policies.auto.prior import fit_prior
from studies.regret import run_scenario
from studies.scenario_generator import generate_scenario
from tests.support.paths import ROOT
from tests.support.policies import build_counts

AUTO = make_policy("auto")
START_TIME, DAY_S = 1.8e9, 86_400
pytestmark = pytest.mark.filterwarnings("error")


def measure_regret(name, policy, runs=64, **overrides):
    scenario = Scenario.from_file(ROOT / "scenarios" / f"{name}.toml", **overrides)
    return simulate(scenario, [policy], runs, seed=1).results[0].regrets.mean()


def apply_refreshes(*refreshes):
    """The counts and memory after each (seconds, cumulative impressions, cumulative reward)."""
    memory = None
    for seconds, impressions, reward in refreshes:
        counts = replace(build_counts([impressions], [reward]), memory=memory)
        memory = AUTO.remember(counts, START_TIME + seconds)
    return replace(counts, memory=memory)


def get_probabilities(counts):
    return AUTO.probabilities(counts, counts.live, None)[0]


def get_estimates(counts):
    return AUTO.describe(counts)["estimate"][0]


def test_auto_is_the_default_policy():
    assert make_policy(DEFAULT_POLICY) == AUTO


@pytest.mark.parametrize(
    ("name", "overrides", "max_ratio"),
    [
        ("ads-10", {"refresh": 200}, 1.0),
        ("late-clicks", {"refresh": 400}, 0.55),
        ("late-clicks", {"refresh": 400, "click_delay_sigma": 0.01}, 0.8),
        ("late-clicks", {"refresh": 400, "click_delay_s": 0, "click_batch_s": 3600}, 0.9),
        ("day-and-night", {"refresh": 500}, 0.8),
        ("best-ad-halves", {"refresh": 800}, 0.25),
        ("loser-improves", {"refresh": 1000}, 1.0),
        ("varied/all-fall", {"refresh": 800}, 0.85),
    ],
)
def test_regret_is_below_thompson(name, overrides, max_ratio):
    auto, thompson = (measure_regret(name, policy, **overrides) for policy in ("auto", "thompson"))
    assert auto < max_ratio * thompson


def test_regret_at_most_doubles_over_ten_times_the_rounds():
    short, long = (
        measure_regret("ads-10", "auto", rounds=rounds, refresh=1000) for rounds in (10**5, 10**6)
    )
    assert long < 2 * short


def test_log_likelihood_differences_match_the_negative_binomial():
    rate, shape = np.array([0.01, 0.02, 0.05]), np.array([5.0, 40.0, 3000.0])
    expected = nbinom.logpmf(12, shape, shape / (shape + 500 * rate))
    actual = compute_log_likelihood(np.array(12.0), np.array(500.0), rate, shape)
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=0.02)


@pytest.mark.parametrize("true_variance", [0.05, 0.5])
def test_empirical_bayes_recovers_the_distribution_of_rates(true_variance):
    rng = np.random.default_rng(1)
    exposure = rng.uniform(100, 3000, 5000)
    reward = rng.poisson(exposure * rng.gamma(1 / true_variance, 0.02 * true_variance, 5000))
    mean = variance = np.zeros(1)
    for _ in range(30):
        mean, variance = fit_prior(reward, exposure, mean, variance)
    assert (mean[0], variance[0]) == pytest.approx((0.02, true_variance), rel=0.1)


@pytest.mark.parametrize(
    ("factors", "best_ad"), [([0.5] * 3, 0), ([2, 2, 2], 0), ([0.5, 1, 1], 1)], ids=str
)
def test_level_change_is_distinguished_from_leader_change(factors, best_ad):
    impressions = np.full((14 * 24, 1), 2000) * [0.8, 0.1, 0.1]
    clicks = impressions * [0.04, 0.03, 0.02]
    clicks[10 * 24 :] *= factors
    times = range(0, 14 * DAY_S, 3600)
    counts = apply_refreshes(*zip(times, impressions.cumsum(0), clicks.cumsum(0), strict=True))
    assert get_estimates(counts) == pytest.approx(np.multiply([0.04, 0.03, 0.02], factors), rel=0.1)
    assert get_probabilities(counts)[best_ad] > 0.9


def test_single_bandit_matches_the_same_bandit_in_a_batch():
    rng, single_memory, batch_memory = np.random.default_rng(1), None, None
    ctr = np.repeat([[0.04, 0.03, 0.01], [0.02, 0.015, 0.005], [0.02, 0.015, 0.05]], 50, axis=0)
    impressions = np.tile([3000, 300, 300], (len(ctr), 1))
    totals = zip(impressions.cumsum(0), rng.binomial(impressions, ctr).cumsum(0), strict=True)
    for step, (impressions, clicks) in enumerate(totals):
        now = START_TIME + 5000 * step
        single = build_counts([impressions], [clicks], log_delay=4)
        single_memory = AUTO.remember(replace(single, memory=single_memory), now)
        batch = build_counts([[impressions]] * 2, [[clicks], [clicks // 2]], log_delay=4)
        batch_memory = AUTO.remember(replace(batch, memory=batch_memory), now)
    for expected, actual in zip(single_memory, batch_memory, strict=True):
        np.testing.assert_allclose(actual[:, 0], expected, atol=1e-9)


def test_batch_of_eligible_sets_matches_single_requests():
    rng = np.random.default_rng(1)
    impressions = rng.integers(100, 50_000, 30)
    counts = build_counts(impressions, rng.binomial(impressions, rng.uniform(0.01, 0.03, 30)))
    counts.memory = AUTO.remember(counts, START_TIME)
    eligible = (rng.random((50, 30)) < 0.3) | np.eye(30, dtype=bool)[rng.integers(30, size=50)]
    expected = [AUTO.probabilities(counts, mask, None) for mask in eligible]
    np.testing.assert_allclose(AUTO.probabilities(counts, eligible, None), expected)


def test_second_best_ad_leads_when_the_best_is_ineligible():
    counts = build_counts([10**6, 10**6, 3000], [50_000, 20_000, 20])
    assert AUTO.probabilities(counts, np.array([[False, True, True]]), None)[0, 1] > 0.99


def test_estimates_are_low_before_any_click():
    counts = apply_refreshes((0, [0, 0], [0, 0]), (60, [5000, 5000], [0, 0]))
    assert get_estimates(counts).max() < 0.001


def test_segments_borrow_as_far_as_they_agree():
    alike = measure_regret("segments/alike", "auto", 200, refresh=400)
    one_segment = {"rounds": 50_000, "refresh": 100, "rounds_per_hour": 900, "segments": {}}
    independent = 4 * measure_regret("segments/rotated", "auto", 400, **one_segment)
    assert alike < 0.6 * independent
    assert measure_regret("segments/rotated", "auto", 200, refresh=400) < 1.3 * independent


def test_one_segment_can_be_sliced_from_the_memory():
    counts = build_counts([[9000, 9000], [9000, 9000]], [[300, 100], [100, 300]])
    per_ad, overall = AUTO.remember(counts, START_TIME)
    for segment in (0, 1):
        sliced = build_counts(counts.impressions[segment], counts.reward[segment])
        sliced.memory = Memory(per_ad[:, segment], overall[:, segment])
        assert AUTO.probabilities(sliced, sliced.live, None)[segment] > 0.99


def test_ads_share_traffic_until_the_first_click():
    scenario = {"rounds": 10_000, "refresh": 100, "ctr": [0.02] * 10, "click_delay_s": 10**9}
    assert simulate(scenario, ["auto"], 1, seed=1).results[0].impressions[-1].min() > 500


def test_new_ad_is_explored_before_the_next_refresh():
    per_ad, overall = apply_refreshes((0, [100_000, 100_000], [2000, 1500])).memory
    counts = build_counts([[100_000, 100_000, 0]], [[2000, 1500, 0]])
    counts.memory = Memory(np.pad(per_ad, [(0, 0), (0, 0), (0, 1)]), overall)
    assert get_probabilities(counts)[2] > 0.5


@pytest.mark.parametrize("seconds", [0, 1, 40 * DAY_S, -5], ids=str)
def test_counts_are_absorbed_after_any_clock_change(seconds):
    counts = apply_refreshes((0, [5000] * 2, [100, 150]), (seconds, [10_000] * 2, [200, 300]))
    assert get_estimates(counts) == pytest.approx([0.02, 0.03], rel=0.02)


def test_memory_ahead_of_the_counts_absorbs_nothing_twice():
    first, second = ([5000, 5000], [100, 150]), ([6000, 9000], [120, 270])
    expected = apply_refreshes((0, *first), (60, *second))
    actual = apply_refreshes((0, *first), (60, *second), (59, *first), (60, *second))
    assert get_estimates(actual) == pytest.approx(get_estimates(expected), rel=1e-4)


def test_idle_period_leaves_probabilities_unchanged():
    steps = [(day * DAY_S, [9000 * day, 900 * day], [270 * day, 18 * day]) for day in range(1, 9)]
    actual = get_probabilities(apply_refreshes(*steps, (400 * DAY_S, *steps[-1][1:])))
    assert actual == pytest.approx(get_probabilities(apply_refreshes(*steps)), abs=1e-4)


@pytest.mark.parametrize("scale", [1, 100_000])
def test_incompatible_memory_restarts_from_the_counts(scale):
    counts = build_counts([[5000 * scale] * 2], [[100 * scale, 150 * scale]])
    counts.memory = Memory(np.ones((13, 1, 2)), np.ones((10, 1, 1)))
    assert get_estimates(counts) == pytest.approx([0.02, 0.03], rel=0.02)
    assert get_probabilities(counts)[1] > 0.99


def test_remember_does_not_modify_its_input_and_needs_no_live_ad():
    counts = apply_refreshes((0, [5000, 5000], [100, 150]))
    counts = replace(counts, impressions=counts.impressions * 2, live=~counts.live, ad_count=0)
    original = deepcopy(counts)
    memory = AUTO.remember(counts, START_TIME + 9)
    assert all(np.isfinite(part).all() for part in memory)
    assert memory.per_ad.shape == counts.memory.per_ad.shape
    np.testing.assert_equal([*counts.memory, counts.reward], [*original.memory, original.reward])


def test_probabilities_do_not_depend_on_the_unit_of_value():
    small, large = (build_counts([[900, 500]], [[30, 5]], [v, 3 * v]) for v in (0.01, 1e6))
    assert get_probabilities(small) == pytest.approx(get_probabilities(large))


def run_with_prior(ctr, prior_clicks, rounds, run_count=100, refresh=250):
    """Mean regret and final probabilities, with a `prior` of `prior_clicks` in 10⁶ impressions."""
    rng, ctr = np.random.default_rng(1), np.array(ctr)
    bandits = BanditBatch(AUTO, run_count, np.ones(len(ctr), bool), rng)
    if prior_clicks is not None:
        bandits.counts.prior_impressions = np.full(len(ctr), 1e6)
        bandits.counts.prior_clicks = np.array(prior_clicks, float)
    cell_indices = bandits.get_cell_indices(*np.indices((run_count, len(ctr)))).ravel()
    for now in range(0, rounds, refresh):
        bandits.refresh_policy(now)
        impressions = rng.multinomial(refresh, bandits.compute_probabilities()[:, 0])
        bandits.record_impressions(cell_indices, impressions.ravel())
        bandits.record_rewards(cell_indices.repeat(rng.binomial(impressions, ctr).ravel()))
    regret = (bandits.counts.impressions[:, 0] @ (ctr.max() - ctr)).mean()
    return regret, bandits.compute_probabilities()[:, 0].mean(axis=0)


def test_correct_prior_reduces_regret():
    ctr = [0.01, 0.015, 0.02, 0.03]
    warm_regret, _ = run_with_prior(ctr, np.multiply(ctr, 1e6), 20_000)
    cold_regret, _ = run_with_prior(ctr, None, 20_000)
    assert warm_regret < 0.5 * cold_regret


@pytest.mark.parametrize(
    "prior_clicks", [[30_000, 10_000], [20_000, 0], [500_000, 30_000]], ids=str
)
def test_wrong_prior_is_overcome(prior_clicks):
    _, probabilities = run_with_prior([0.02, 0.03], prior_clicks, 150_000)
    assert probabilities[1] > 0.95


def test_lift_is_unknown_before_any_reward():
    assert AUTO.estimate_lift(apply_refreshes((0, [500, 500], [0, 0]))) is None


def test_lift_is_the_value_gained_over_even_rotation():
    counts = build_counts([[90_000, 10_000]], [[2700, 100]], value=[2, 3])
    lift = AUTO.estimate_lift(counts)
    assert lift.baseline_reward == pytest.approx(50_000 * (2 * 0.03 + 3 * 0.01), rel=0.02)
    assert lift.extra_reward == pytest.approx(2 * 2700 + 3 * 100 - lift.baseline_reward)
    assert 0 < lift.low < lift.extra_reward < lift.high


@pytest.mark.parametrize("name", ["ads-100", "day-and-night", "ad-churn"])
def test_lift_interval_covers_the_true_lift(name):
    scenario = Scenario.from_file(ROOT / "scenarios" / f"{name}.toml", refresh=2000)
    _, estimate, low, high, true_lift, _ = run_scenario(scenario, 20, "auto")
    assert ((low < true_lift) & (true_lift < high)).mean() >= 0.9
    assert estimate.mean() == pytest.approx(true_lift.mean(), rel=0.2)


def test_generator_is_seeded_and_mostly_keeps_the_ranking():
    generated = [generate_scenario(seed) for seed in range(40)]
    assert generated[7] == generate_scenario(7)
    assert sum(labels[0] == "fixed" for _, labels in generated) >= 20


def test_first_refresh_explores_ads_of_every_value():
    counts = build_counts([[0, 0, 0]], [[0, 0, 0]], value=[0.5, 1, 2.5])
    assert get_probabilities(counts).min() > 0.01
