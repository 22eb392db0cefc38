"""The campaigns under load, and what they must be charged. Each is its own advertiser."""

import math
from fractions import Fraction

CAMPAIGN_PLACEMENTS = ["sold-top", "sold-side"]

# Prices are not round, so that a float or a rounding error shows. The limits differ widely, so
# that they are reached at different times of a long run.
CAMPAIGNS = {
    "cpm": {"cpm": 2.501},
    "cpc": {"cpc": 0.070001},
    **{f"goal-{goal}": {"cpm": 3.003, "impressions": goal} for goal in (3, 70, 700)},
    **{f"cpm-budget-{budget}": {"cpm": 10.001, "budget": budget / 20} for budget in (1, 30)},
    **{f"cpc-budget-{budget}": {"cpc": 0.300001, "budget": budget} for budget in (1, 30)},
}
CAMPAIGN_ADS = [f"{campaign}.banner" for campaign in CAMPAIGNS]


def create_campaigns(admin_client):
    for campaign, settings in CAMPAIGNS.items():
        body = settings | {
            "advertiser": campaign,
            "placements": CAMPAIGN_PLACEMENTS,
            "ads": {"banner": {}},
        }
        admin_client.put(f"/campaigns/{campaign}", json=body).raise_for_status()


def _parse_terms(settings):
    """Return the exact price of one impression or click, and how many the budget covers."""
    price = Fraction(str(settings.get("cpc", 0))) + Fraction(str(settings.get("cpm", 0))) / 1000
    return price, Fraction(str(settings["budget"])) // price if "budget" in settings else math.inf


def compute_charge_micros(settings, impressions, clicks):
    price, max_units = _parse_terms(settings)
    return min(clicks if "cpc" in settings else impressions, max_units) * price * 10**6


def compute_impression_limit(settings):
    _, max_units = _parse_terms(settings)
    return settings.get("impressions", max_units if "cpm" in settings else math.inf)
