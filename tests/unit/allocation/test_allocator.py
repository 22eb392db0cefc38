import math

import numpy as np
import pytest

from adbandit.allocation.allocator import MIN_IMPRESSION_VALUE, Allocator, compute_optimistic_rates


def build_allocator(groups, paced=(), impression_values=0.0, click_values=0.0):
    zeros = np.zeros(len(groups))
    is_paced = np.isin(np.arange(max(groups) + 1), paced)
    return Allocator(np.array(groups), is_paced, zeros + impression_values, zeros + click_values)


@pytest.mark.parametrize(
    ("eligible", "expected"),
    [
        ([1, 1, 1, 1], [3 / 6, 2 / 6, 1 / 6, 0]),
        ([1, 0, 0, 1], [3 / 4, 0, 1 / 4, 0]),
        ([0, 1, 1, 0], [3 / 6, 2 / 6, 0, 1 / 6]),
        ([0, 0, 0, 1], [0, 0, 1, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 1]),
    ],
)
def test_bids_are_log_odds_against_house_ads_or_an_empty_slot(eligible, expected):
    allocator = build_allocator([0, 1, 0, 2], paced=[0, 1])
    allocator.bids[:2] = math.log(3), math.log(2)
    probabilities = allocator.compute_probabilities(np.array(eligible, bool), np.full(4, 0.01))
    assert probabilities == pytest.approx(expected)


def test_remainder_goes_to_highest_revenue_then_unpriced_campaigns_then_house_ads():
    # A CPM of 5, a CPC of 1, a campaign without a price, and a house ad.
    allocator = build_allocator([0, 1, 2, 3], [], [0.005, 0, MIN_IMPRESSION_VALUE, 0], [0, 1, 0, 0])
    eligible = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]], bool)
    rates = np.repeat([[0.004], [0.006], [0.1], [0.1]], 4, axis=1)
    assert (allocator.compute_probabilities(eligible, rates) == np.eye(4, 5)).all()


def test_equal_revenues_share_equally():
    allocator = build_allocator([0, 1, 2], impression_values=[2, 2, 1])
    assert allocator.compute_probabilities(np.ones(3, bool), np.ones(3)).tolist() == [
        0.5,
        0.5,
        0,
        0,
    ]


def test_paced_campaigns_get_the_requests_on_which_they_have_the_advantage():
    allocator = build_allocator([0, 1], paced=[0, 1])
    rates = np.array([[0.11, 0.01], [0.10, 0.02]])  # the first has the higher CTR on both
    probabilities = allocator.compute_probabilities(np.ones(2, bool), rates)
    assert probabilities == pytest.approx(np.eye(2, 3), abs=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_probabilities_sum_to_one_over_eligible_groups(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation([*range(6), *rng.integers(6, size=5)])
    paced = np.flatnonzero(rng.random(6) < seed / 19)
    allocator = build_allocator(groups, paced, *rng.integers(3, size=(2, 11)))
    allocator.bids[:] = rng.choice([-70, 0, 5, 1000], 6)
    for eligible_shape, rate_shape in [((11,), (9, 11)), ((9, 11), (11,)), ((9, 11), (9, 11))]:
        eligible = rng.random(eligible_shape) < 0.3
        rates = rng.random(rate_shape) * rng.integers(2)
        probabilities = allocator.compute_probabilities(eligible, rates)
        has_ad = np.broadcast_to(eligible @ (groups[:, None] == np.arange(6)), (9, 6))
        assert probabilities.sum(axis=1) == pytest.approx(1)
        assert (probabilities >= 0).all()
        assert not probabilities[:, :6][~has_ad].any()


def test_optimistic_rate_exceeds_the_observed_rate_and_grows_while_an_ad_is_not_served():
    early = compute_optimistic_rates(np.array([0, 100, 0]), np.array([200, 10_000, 0]))
    late = compute_optimistic_rates(np.array([0, 10_000, 0]), np.array([200, 1_000_000, 0]))
    assert 0.01 < late[1] < early[1] < 0.012
    assert early[1] < early[0] < late[0] < late[2] == 1
