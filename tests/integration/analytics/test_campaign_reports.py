"""Campaigns in reports, metrics, URL macros and conversions."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.traffic import generate_impressions, get_future_hour


def put_campaign(worker_pool, campaign, **fields):
    worker_pool.http.put(f"/campaigns/{campaign}", json=fields).raise_for_status()


def test_report_per_campaign_uses_the_price_at_time_of_serving(worker_pool):
    placement = worker_pool.create_placement({"own": {"value": 2}})
    shared = {"placements": [placement], "advertiser": "Reported", "ads": {"a": {}, "b": {}}}
    put_campaign(worker_pool, "report-cpm", cpm=5, **shared)
    put_campaign(worker_pool, "report-cpc", cpc=0.25, **shared)
    for ad in "report-cpm.a", "report-cpm.b", "report-cpc.a":
        generate_impressions(worker_pool, placement, ad, 10, 3)
    put_campaign(worker_pool, "report-cpm", cpm=8)
    generate_impressions(worker_pool, placement, "report-cpm.a", 10)
    generate_impressions(worker_pool, placement, "own", 2, 1)

    report = worker_pool.http.get(f"/placements/{placement}/report?per=campaign").json()
    columns = "campaign", "advertiser", "impressions", "clicks", "earned"
    assert [tuple(row[column] for column in columns) for row in report["rows"]] == [
        (None, None, 2, 1, 2),
        ("report-cpc", "Reported", 10, 3, 0.75),
        ("report-cpm", "Reported", 30, 6, 0.18),
    ]


def test_metrics_show_delivery_spend_and_progress(worker_pool):
    placement = worker_pool.create_placement([])
    flight = {"starts_at": "2000-01-01", "ends_at": "2099-12-31", "pacing": "asap"}
    fields = {"placements": [placement], "ads": {"a": {}}, "impressions": 1000, "cpm": 5}
    put_campaign(worker_pool, "scraped", **fields, **flight)
    generate_impressions(worker_pool, placement, "scraped.a", 10, 2)

    samples = {
        sample.name.removeprefix("adbandit_campaign_"): sample.value
        for family in text_string_to_metric_families(worker_pool.http.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("campaign") == "scraped"
    }
    elapsed_fraction = (get_future_hour(0) / (365.25 * 86_400) - 30) / 100
    assert samples == {
        "impressions_total": 10,
        "clicks_total": 2,
        "spend_total": 0.05,
        "delivered_ratio": 0.01,
        "expected_ratio": pytest.approx(elapsed_fraction, abs=0.01),
    }


def test_campaign_supplies_its_macro_and_conversion_window(worker_pool, browser_client):
    placement = worker_pool.create_placement([])
    ads = {"a": {"url": "https://shop.example/{campaign}/{ad_id}"}}
    put_campaign(worker_pool, "macro", placements=[placement], ads=ads, conversion_window_s=60)
    decision = worker_pool.choose_ad(placement)
    location = browser_client.get(decision["click_url"]).headers["location"]
    assert location == decision["creative"]["url"] == "https://shop.example/macro/macro.a"
    worker_pool.set_clock(get_future_hour(1))
    response = worker_pool.http.post("/conversion", json={"click_id": decision["decision_id"]})
    assert response.status_code == 410
