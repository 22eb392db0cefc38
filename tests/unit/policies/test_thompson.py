"""Thompson sampling's integrated probabilities match posterior sampling."""

import numpy as np
import pytest
from scipy import stats

from adbandit.policies import make_policy
from adbandit.policies.beta import sample_beta
from tests.support.policies import assert_frequencies, build_counts

THOMPSON = make_policy("thompson")
CASES = {
    "no impressions": ([0, 0, 0], [0, 0, 0], None),
    "typical": ([900, 4000, 300, 50], [20, 100, 4, 0], None),
    "new ad beside established ads": ([10**7, 10**7, 200], [300_000, 299_500, 2], None),
    "always clicked": ([30, 5, 400], [30, 5, 390], None),
    "partial rewards": ([100, 80], [3.5, 4.25], None),
    "unequal values": ([500, 900, 0, 3], [20, 10, 0, 1], [1, 3, 0.05, 0.1]),
    "many ads": (np.arange(100, 400), np.arange(300) % 7, None),
}


@pytest.mark.parametrize(("impressions", "reward", "value"), CASES.values(), ids=CASES)
def test_probabilities_match_monte_carlo(impressions, reward, value):
    counts, rng = build_counts(impressions, reward, value), np.random.default_rng(1)
    size = 2_000_000 // len(impressions)
    draws = rng.beta(
        1 + counts.reward, 1 + counts.impressions - counts.reward, (size, len(impressions))
    )
    expected = np.bincount((draws * counts.value).argmax(axis=1), minlength=len(impressions)) / size
    actual = THOMPSON.probabilities(counts, counts.live, rng)
    assert (abs(actual - expected) < 4.5 * np.sqrt(actual * (1 - actual) / size) + 5e-4).all()


@pytest.mark.parametrize(("impressions", "reward", "value"), CASES.values(), ids=CASES)
def test_probabilities_for_distinct_eligible_sets_match_monte_carlo(impressions, reward, value):
    counts, rng = build_counts(impressions, reward, value), np.random.default_rng(1)
    ad_count, size = len(impressions), 2_000_000 // len(impressions)
    samples = rng.beta(1 + counts.reward, 1 + counts.impressions - counts.reward, (size, ad_count))
    samples *= counts.value
    masks = rng.random((6, ad_count)) < 0.6
    masks[0] = samples.mean(axis=0) <= np.quantile(samples.mean(axis=0), 0.3)  # only the worst ads
    masks[np.arange(1, 6), rng.integers(ad_count, size=5)] = True
    for actual, mask in zip(THOMPSON.probabilities(counts, masks, rng), masks, strict=True):
        winners = np.where(mask, samples, -1).argmax(axis=1)
        expected = np.bincount(winners, minlength=ad_count) / size
        assert (abs(actual - expected) < 4.5 * np.sqrt(actual * (1 - actual) / size) + 1e-3).all()


def test_small_probability_matches_closed_form():
    # With no click in 300 impressions, an ad beats a known 3% with probability 0.97^301.
    counts = build_counts([10**8, 300], [3 * 10**6, 0])
    assert THOMPSON.probabilities(counts, counts.live, None)[1] == pytest.approx(0.97**301, 0.01)


def test_frequencies_match_returned_probabilities():
    counts, rng = build_counts([100, 100, 100, 100], [3, 5, 2, 50]), np.random.default_rng(1)
    eligible = np.array([True, True, True, False])
    ads, probabilities = THOMPSON.draw(counts, eligible, 50_000, rng)
    assert_frequencies(ads, [probabilities[ads == ad][0] for ad in range(3)] + [0])


@pytest.mark.parametrize(("a", "b"), [(1, 1), (1, 300), (2.5, 1), (30, 970), (3e5, 1e7)])
def test_sample_beta_has_the_beta_distribution(a, b):
    draws = sample_beta(
        np.full(100_000, float(a)), np.full(100_000, float(b)), np.random.default_rng(1)
    )
    assert stats.kstest(draws, stats.beta(a, b).cdf).pvalue > 0.001
