"""The placements under load. Each one exposes a different invariant to the audit."""

from tests.chaos.campaigns import CAMPAIGN_PLACEMENTS

IMPRESSION_CAP = 10
CAPPED_ADS = [f"capped{index}" for index in range(2000)]
EXPLORATION_PULLS = 300
FREQUENCY_CAP = 2
TRACED_ADS = [f"ad{index}" for index in range(1000)]

_TEN_ADS = {f"ad{index}": {} for index in range(10)}

PLACEMENTS = {
    "learning": {"policy": "auto", "ads": _TEN_ADS},
    "contextual": {"policy": "linucb", "features": ["topic"], "ads": _TEN_ADS},
    "exploring": {"policy": {"name": "etc", "pulls": EXPLORATION_PULLS}, "ads": _TEN_ADS},
    # Requests include two of these ads at a time, so that caps are reached throughout the run.
    "capped": {
        "policy": "thompson",
        "ads": {ad: {"max_impressions": IMPRESSION_CAP} for ad in CAPPED_ADS},
    },
    "frequency": {
        "policy": "ucb",
        "ads": {
            ad: {"frequency_cap": {"impressions": FREQUENCY_CAP, "per_s": 86_400}} for ad in "ab"
        },
    },
    # Each request includes one ad, so an indeterminate request cannot mask another's double count.
    "traced": {"policy": "uniform", "ads": {ad: {} for ad in TRACED_ADS}},
    # Their ads come from campaigns. Each request includes one, too.
    **{name: {"policy": "auto"} for name in CAMPAIGN_PLACEMENTS},
}
