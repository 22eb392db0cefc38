import json

import numpy as np
import pytest

from adbandit.errors import InvalidInputError
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.population import Population
from tests.support.paths import ROOT

# Each topic clicks one ad five times as often as the other.
POPULATION = Population(
    ["topic"],
    [{"topic": ("python",)}, {"topic": ("sql",)}],
    np.array([0.5, 0.5]),
    np.array([[0.1, 0.02], [0.02, 0.1]]),
)


def run_campaigns(campaigns, policy="thompson", **fields):
    scenario = {"rounds": 20_000, "refresh": 100, "campaigns": campaigns} | fields
    simulation = simulate(scenario, [policy], runs=1, seed=1)
    return {row["campaign"]: row for row in simulation.summary()["results"][0]["campaigns"]}


def test_sold_out_campaigns_get_the_visitors_who_click_them():
    campaigns = {name: {"ads": [ad], "impressions": 10_000} for ad, name in enumerate("ab")}
    for result in run_campaigns(campaigns, "auto", population=POPULATION).values():
        assert result["impressions"] >= 9850  # sold out, so an empty slot cannot be recovered
        assert result["clicks"] > 880  # rotation earns 600, and the optimum is 1,000


def test_targeting_and_flight_limit_an_unpaced_campaign():
    campaign = {"ads": [0], "targeting": {"topic": "SQL"}, "starts_at_s": 5000, "ends_at_s": 15_000}
    result = run_campaigns({"a": campaign}, population=POPULATION)["a"]
    assert result["impressions"] == pytest.approx(5000, abs=200)
    assert result["clicks"] == pytest.approx(100, abs=35)


def test_goals_are_met_and_the_remainder_goes_to_the_highest_revenue():
    campaigns = {
        "impressions": {"ads": [0, 1], "impressions": 4000},
        "cpm": {"ads": [2], "budget": 6, "cpm": 3},
        "cpc": {"ads": [3], "budget": 50, "cpc": 0.5},
        "high": {"ads": [4], "cpc": 1},
        "low": {"ads": [5], "cpm": 10},
    }
    results = run_campaigns(campaigns, ctr=[0.01, 0.2, 0.05, 0.05, 0.05, 0.5, 0.9])
    assert results["impressions"]["impressions"] == 4000
    assert results["impressions"]["clicks"] > 700  # the policy found the better creative
    assert results["cpm"]["impressions"] == 2000
    assert results["cpc"]["spend"] == 50
    assert results["cpc"]["clicks"] < 105
    assert results["high"]["impressions"] > 11_000


def test_daily_delivery_follows_traffic_and_leaves_other_slots_empty():
    result = run_campaigns(
        {"a": {"ads": [0], "impressions": 12_000}},
        ctr=[0.01],
        rounds=72_000,
        rounds_per_hour=1000,
        hourly_traffic=[1] * 12 + [4] * 12,
        daily_traffic=[3, 2, 1, 1, 1, 1, 1],
    )["a"]
    assert result["daily_delivered"] == pytest.approx([6000, 4000, 2000], rel=0.05)
    assert result["daily_planned"] == pytest.approx([6000, 4000, 2000], rel=0.05)


def test_example_scenario_is_reported_as_a_table_and_as_json():
    simulation = simulate(ROOT / "examples" / "campaign-scenario.toml", ["uniform"], runs=1, seed=1)
    assert ["uniform", "acme", "20,000"] in [row.split()[:3] for row in str(simulation).split("\n")]
    campaigns = json.loads(json.dumps(simulation.summary()))["results"][0]["campaigns"]
    assert [campaign["campaign"] for campaign in campaigns] == ["acme", "globex"]


@pytest.mark.parametrize(
    ("campaign", "message"),
    [
        ({"ads": [2]}, "there is no ad 2"),
        ({"ads": [0]}, "ad 0 belongs to a"),
        ({"ads": [1], "budget": 5}, "budget requires cpm or cpc"),
        ({"ads": [1], "cpm": 5, "cpc": 1}, "cpm or cpc, not both"),
        ({"ads": [1], "impressions": 5, "clicks": 1}, "at most one of"),
        ({"ads": [1], "starts_at_s": 9, "ends_at_s": 5}, "is not after starts_at_s"),
    ],
)
def test_invalid_campaign_is_rejected(campaign, message):
    with pytest.raises(InvalidInputError, match=message):
        run_campaigns({"a": {"ads": [0]}, "b": campaign}, ctr=[0.1, 0.1])
