"""Summarizes a load test, and compares the acknowledged counts with the service's."""

from collections import Counter
from typing import Any

import numpy as np

from adbandit.formatting import format_table
from loadtest.generator import ClientStatistics, LoadTestConfig

type Report = dict[str, Any]  # printed as it is by --json

PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}
_LATENCY_HEADING = "ms from the scheduled send time"
_AD_COLUMN_FORMATS = {
    "ad_id": "",
    "ctr": ".2%",
    "impressions": ",",
    "share": ".1%",
    "clicks": ",",
    "regret": ",.1f",
}


def build_report(
    config: LoadTestConfig, clients: list[ClientStatistics], service_stats: dict[str, Any]
) -> Report:
    impressions = sum((client.impressions for client in clients), Counter())
    clicks = sum((client.clicks for client in clients), Counter())
    errors = sum((client.errors for client in clients), Counter())
    indeterminate_counts = sum((client.indeterminate_counts for client in clients), Counter())
    duration_s = max(
        config.visit_count / config.rate, *(client.last_decision_offset_s for client in clients)
    )
    best_ctr = max(config.ctr_by_ad.values())
    ads = [
        {
            "ad_id": ad_id,
            "ctr": ctr,
            "impressions": impressions[ad_id],
            "share": impressions[ad_id] / max(impressions.total(), 1),
            "clicks": clicks[ad_id],
            "regret": impressions[ad_id] * (best_ctr - ctr),
        }
        for ad_id, ctr in config.ctr_by_ad.items()
    ]
    latencies_s = {
        path: np.concatenate([client.latencies_s[path] for client in clients])
        for path in clients[0].latencies_s
    }
    return {
        "placement": config.placement,
        "visits": config.visit_count,
        "decisions": impressions.total(),
        "clicks": clicks.total(),
        "regret": sum(ad["regret"] for ad in ads),
        "rate": impressions.total() / duration_s,
        "latency_ms": {
            path: compute_percentiles_ms(values)
            for path, values in latencies_s.items()
            if values.size
        },
        "worst_lag_ms": 1000 * max(client.max_schedule_lag_s for client in clients),
        "errors": dict(errors),
        "in_doubt": indeterminate_counts.total(),
        "ads": ads,
        "mismatches": [
            *find_mismatches(
                "impressions", impressions, service_stats, indeterminate_counts["/choose"]
            ),
            *find_mismatches("clicks", clicks, service_stats, indeterminate_counts["/feedback"]),
        ],
    }


def find_mismatches(
    metric: str, acknowledged: Counter[str], service_stats: dict[str, Any], indeterminate_count: int
) -> list[str]:
    """Every acknowledgement must be counted, plus at most one per indeterminate request."""
    counted = Counter({ad["ad_id"]: ad[metric] for ad in service_stats["ads"]})
    missing, excess = acknowledged - counted, counted - acknowledged
    mismatched_ads = missing + excess if excess.total() > indeterminate_count else missing
    return [
        f"{ad_id}: {acknowledged[ad_id]} {metric} were acknowledged, "
        f"but the service counts {counted[ad_id]}"
        for ad_id in sorted(mismatched_ads)
    ]


def compute_percentiles_ms(latencies_s: np.typing.ArrayLike) -> dict[str, float]:
    values = 1000 * np.percentile(latencies_s, list(PERCENTILES.values()), method="higher")
    return dict(zip(PERCENTILES, values.tolist(), strict=True))


def format_report(report: Report) -> str:
    latency_table = format_table(
        {_LATENCY_HEADING: ""} | dict.fromkeys(PERCENTILES, ",.1f"),
        [{_LATENCY_HEADING: path} | row for path, row in report["latency_ms"].items()],
    )
    errors = ", ".join(f"{count:,} × {error}" for error, count in report["errors"].items())
    if report["mismatches"]:
        count_check = "\n  ".join(["MISMATCH", *report["mismatches"]])
    elif report["in_doubt"]:
        count_check = f"consistent with /stats, given {report['in_doubt']:,} indeterminate requests"
    else:
        count_check = "equal to /stats for every ad"
    return (
        f"{report['decisions']:,} of {report['visits']:,} visits served, "
        f"{report['rate']:,.0f} per second; "
        f"{report['clicks']:,} clicks, regret {report['regret']:,.1f}\n\n"
        f"{latency_table}\n\n"
        f"{format_table(_AD_COLUMN_FORMATS, report['ads'])}\n\n"
        f"Generator: at most {report['worst_lag_ms']:,.1f} ms behind its schedule\n"
        f"Errors: {errors or 'none'}\n"
        f"Counts: {count_check}"
    )
