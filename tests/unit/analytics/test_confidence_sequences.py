"""Error rates under continuous monitoring: a short version of studies/winners.py."""

import numpy as np
import pytest
from scipy.stats import binomtest

from adbandit.analytics.confidence_sequences import (
    compute_lift_interval,
    compute_log_likelihood_ratios,
    compute_rate_interval,
    find_winner,
    is_significant_winner,
)
from studies.winners import HOURLY_CTR_FACTORS, NO_WINNER, Case, MonitoringSimulation


@pytest.mark.parametrize("has_daily_cycle", [False, True])
@pytest.mark.parametrize("policy", ["uniform", "auto"])
def test_false_winner_rate_on_identical_ads_is_below_alpha(policy, has_daily_cycle):
    case = Case(policy, (0.05, 0.05), 6_000, 200, has_daily_cycle)
    outcome = MonitoringSimulation(case, run_count=300).run()
    assert (outcome.first_winner != NO_WINNER).mean() <= 0.05
    assert outcome.rate_interval_missed.mean() <= 0.05


def test_larger_share_of_high_ctr_hours_does_not_make_a_winner():
    case = Case("uniform", (0.05, 0.05), 4_800, 200, has_daily_cycle=True, is_skewed=True)
    outcome = MonitoringSimulation(case, run_count=300).run()
    assert (outcome.first_winner != NO_WINNER).mean() <= 0.05


@pytest.mark.parametrize(
    ("case", "min_power"),
    [
        (Case("uniform", (0.2, 0.05), rounds=5_000), 1),
        (Case("ucb", (0.5, 0.2), rounds=5_000), 0.99),
        (Case("uniform", (0.03, 0.02), rounds=20_000), 0.7),
    ],
)
def test_better_ad_is_declared_winner(case, min_power):
    outcome = MonitoringSimulation(case, run_count=200).run()
    assert (outcome.first_winner == 0).mean() >= min_power


def test_lift_interval_covers_true_lift_at_every_check():
    case = Case("auto", (0.1, 0.03), 5_000, 200, has_daily_cycle=True, holdout=0.2)
    outcome = MonitoringSimulation(case, run_count=200).run()
    assert outcome.lift_interval_missed.mean() <= 0.05


def test_lift_interval_is_narrow_across_holdout_changes():
    # 1,000,000 decisions at each share, with a CTR of 3% for the policy and 2% for the holdout.
    lower, upper = compute_lift_interval([(0.1, 27_000, 2_000), (0.5, 15_000, 10_000)])
    assert 12_000 < lower < 9_000 + 5_000 < upper < 16_000


@pytest.mark.parametrize(
    ("clicks", "impressions"), [(0, 500), (100, 10_000), (10**6, 10**8), (45, 50)]
)
def test_rate_interval_is_one_to_two_times_the_fixed_sample_interval(clicks, impressions):
    fixed = binomtest(clicks, impressions).proportion_ci()
    [lower], [upper] = compute_rate_interval(np.array([impressions]), np.array([clicks]))
    assert lower <= fixed.low and fixed.high <= upper < lower + 2 * (fixed.high - fixed.low)


def test_winner_is_correct_under_simpsons_paradox():
    impressions = np.where(HOURLY_CTR_FACTORS[:, None] > 1, [9_000, 1_000], [1_000, 9_000])
    clicks = impressions * HOURLY_CTR_FACTORS[:, None] * [0.02, 0.026]
    assert (clicks.sum(axis=0) / impressions.sum(axis=0)).argmax() == 0
    assert find_winner(impressions, clicks, 1, np.ones(2)) == 1


def test_winner_search_matches_exhaustive_search():
    rng, distinct_results = np.random.default_rng(1), set()
    for _ in range(200):
        impressions, value = rng.integers(0, 3, (4, 5)) * 2_000.0, rng.uniform(1, 2, 5)
        ctr = rng.random((4, 1)) * rng.random(5) / 5
        clicks = rng.binomial(impressions.astype(int), ctr).astype(float)
        exposure = impressions / value
        expected = [
            ad
            for ad in range(5)
            if is_significant_winner(compute_log_likelihood_ratios(exposure, clicks, 1, ad), ad)
        ] or [None]
        assert [find_winner(impressions, clicks, 1, value)] == expected
        distinct_results.update(expected)
    assert len(distinct_results) == 6
