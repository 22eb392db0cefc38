import json

import numpy as np
import pytest

from adbandit.allocation.pacer import PacingState, update_pacing
from adbandit.allocation.plan import DeliveryPlan
from adbandit.allocation.projection import project_delivery
from tests.support.pacing import PacedCampaign, run_ticks

YEAR_S = 365 * 86_400


def project_campaign(campaign):
    state = campaign.state
    return project_delivery(campaign.plan, state.time, delivered=state.impressions, state=state)


@pytest.mark.parametrize(
    ("goal", "flight_s", "request_rate", "reach", "interval_s"),
    [
        (1000, 60, 100, 1, 1),
        (3000, 120, 5000, 1, 1),
        (20_000, 120, 200, 1, 1),
        (1000, 120, 1000, 0.02, 1),
        (200, YEAR_S, 100, 1, YEAR_S / 2000),
        (10**8, YEAR_S, 100, 0.1, YEAR_S / 2000),
    ],
)
def test_flight_follows_its_plan_to_the_exact_goal(goal, flight_s, request_rate, reach, interval_s):
    campaign = PacedCampaign(DeliveryPlan(goal, 0, flight_s), reach)
    for now in run_ticks([campaign], lambda time: request_rate, interval_s, seed=7):
        assert campaign.delivered / goal == pytest.approx(now / flight_s, abs=0.03)
        assert not project_campaign(campaign).is_at_risk
    assert campaign.delivered == goal


@pytest.mark.parametrize("ctr", [0.002, 0.2])
def test_click_goal_is_paced_without_a_known_ctr(ctr):
    campaign = PacedCampaign(DeliveryPlan(2000, 0, 2000), ctr=ctr)
    for now in run_ticks([campaign], lambda time: 2000, seed=7):
        assert campaign.delivered == pytest.approx(now, abs=120)
    assert campaign.delivered == pytest.approx(2000, abs=5)


def test_deficit_of_an_outage_is_spread_over_the_remaining_flight():
    campaign = PacedCampaign(DeliveryPlan(20_000, 0, 2000))
    ticks = run_ticks([campaign], lambda time: 0 if 400 <= time < 800 else 1000)
    rates = np.diff([campaign.delivered for now in ticks if now % 100 == 0]) / 100
    assert (rates[7:-1] > 9).all()
    assert rates.max() < 22  # the plan is 10, and traffic allows 1,000
    assert campaign.delivered == 20_000


@pytest.mark.parametrize("new_goal", [8000, 20_000])
def test_edited_goal_is_reached_at_the_end_of_the_flight(new_goal):
    campaign = PacedCampaign(DeliveryPlan(10_000, 0, 1000))
    for now in run_ticks([campaign], lambda time: 1000):
        if now == 500:
            campaign.plan = DeliveryPlan(new_goal, 0, 1000)
        if now == 950:
            assert campaign.delivered < 0.99 * new_goal
    assert campaign.delivered == new_goal


def test_shortfall_is_shared_in_proportion_and_projected_early():
    goals_and_reaches = [(300_000, 1), (80_000, 0.3), (20_000, 1)]  # twice the traffic
    campaigns = [PacedCampaign(DeliveryPlan(g, 0, 2000), reach) for g, reach in goals_and_reaches]
    for now in run_ticks(campaigns, lambda time: 100):
        if now == 400:
            projections = [project_campaign(campaign) for campaign in campaigns]
    for campaign, projection in zip(campaigns, projections, strict=True):
        assert campaign.delivered / campaign.plan.goal == pytest.approx(0.5, abs=0.04)
        assert projection.is_at_risk
        assert projection.projected == pytest.approx(campaign.delivered, rel=0.1)


def test_undeliverable_campaign_does_not_affect_others():
    campaigns = [PacedCampaign(DeliveryPlan(5000, 0, 500), reach) for reach in (1e-12, 1)]
    list(run_ticks(campaigns, lambda time: 20))
    assert [campaign.delivered for campaign in campaigns] == [0, 5000]


def test_state_survives_json_a_clock_step_and_a_counter_reset():
    plan = DeliveryPlan(1000, 0, 100)
    state = update_pacing(None, plan, 50, delivered=500, impressions=500)
    assert PacingState(*json.loads(json.dumps(state))) == state
    state = update_pacing(state, plan, 40, delivered=0, impressions=0)
    assert np.isfinite(state).all()
    assert 0 < state.headroom < 50


@pytest.mark.parametrize(
    ("now", "delivered", "expected"),
    [
        (-5, 0, (0, 10_000, False)),
        (1, 0, (100, 10_000, False)),
        (50, 4950, (5000, 10_000, False)),
        (50, 3000, (5000, 6000, True)),
        (50, 10_000, (5000, 10_000, False)),
        (200, 9000, (10_000, 9000, True)),
    ],
)
def test_projection_without_state_extrapolates_the_flight(now, delivered, expected):
    projection = project_delivery(DeliveryPlan(10_000, 0, 100), now, delivered=delivered)
    assert projection == pytest.approx(expected)
