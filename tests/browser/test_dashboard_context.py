"""Features, targeting, schedules and priors in the dashboard."""

from playwright.sync_api import expect

from tests.support.browser import run_in_thread
from tests.support.dashboard import (
    click_button,
    fill_fields,
    get_form_error,
    get_row,
    get_tile_value,
    open_dialog,
    submit_dialog,
)
from tests.support.traffic import generate_impressions, parse_timestamp


def add_condition(page, key, operator, values):
    click_button(page, "Add a condition")
    page.get_by_label("Context key", exact=True).last.fill(key)
    page.get_by_label("Operator").last.select_option(operator)
    page.get_by_label("Values", exact=True).last.fill(values)


def test_targeting_schedule_and_prior_are_edited(page, worker_pool, open_dashboard):
    initial_targeting = {"city": ["washington, dc"], "topic": ["sql"]}
    placement = worker_pool.create_placement({"a": {"targeting": initial_targeting}})
    path = f"/placements/{placement}/ads/a"
    open_dashboard(placement)
    open_dialog(page, "Edit a")
    page.get_by_role("button", name="Remove the condition").last.click()
    add_condition(page, "country", "is", "US, CA")
    add_condition(page, "device", "is not", "tablet")
    fill_fields(page, {"prior.impressions": 5000, "prior.clicks": 0})
    submit_dialog(page, "Save", schedule="mon-fri\nsat,sun 00:00-24:00")
    ad = worker_pool.http.get(path).json()
    assert ad["targeting"] == {
        "city": ["washington, dc"],
        "country": ["us", "ca"],
        "device": {"not": ["tablet"]},
    }
    assert ad["schedule"] == ["mon-fri", "sat,sun 00:00-24:00"]
    assert ad["prior"] == {"impressions": 5000, "clicks": 0}
    expect(get_row(page, "a").locator(".badge")).to_have_text("Targeted")
    expect(get_row(page, "a")).to_contain_text("country is us, ca; device is not tablet")

    open_dialog(page, "Edit a")
    for _ in range(3):
        page.get_by_role("button", name="Remove the condition").first.click()
    submit_dialog(page, "Save", schedule="", **{"prior.impressions": "", "prior.clicks": ""})
    assert not worker_pool.http.get(path).json().keys() & {"targeting", "schedule", "prior"}


def test_invalid_targeting_schedule_and_prior_are_reported_by_label(
    page, worker_pool, open_dashboard
):
    open_dashboard(worker_pool.create_placement(["a"]))
    open_dialog(page, "Edit a")
    add_condition(page, "country code", "is", "")
    click_button(page, "Save")
    expect(get_form_error(page)).to_contain_text("Targeting: each condition needs a key and")
    page.get_by_label("Values", exact=True).fill("US")
    fill_fields(page, {"schedule": "weekdays", "prior.impressions": 1, "prior.clicks": 2})
    click_button(page, "Save")
    for message in ("Targeting: should have only", "Weekly schedule: should be", "Prior: clicks"):
        expect(get_form_error(page)).to_contain_text(message)


def test_status_follows_the_schedule(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement({"a": {"schedule": ["09:00-17:00"]}})
    worker_pool.set_clock(parse_timestamp("03-01T08:00Z"))
    open_dashboard(placement)
    expect(get_row(page, "a").locator(".status")).to_contain_text("Outside its schedule")
    worker_pool.set_clock(parse_timestamp("03-01T10:00Z"))
    expect(get_row(page, "a").locator(".status")).to_have_text("Serving")


def test_features_show_their_gain_and_the_leading_ads(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["boots", "tickets"], policy="linucb")
    open_dashboard(placement)
    open_dialog(page, "Settings")
    expect(page.locator("#features")).to_be_hidden()
    submit_dialog(page, "Save", features="country, topic")
    for topic, preferred_ad in (("hiking", "boots"), ("music", "tickets")):
        for ad_id in ("boots", "tickets"):
            arguments = worker_pool, placement, ad_id, 60, 30 if ad_id == preferred_ad else 6
            run_in_thread(
                generate_impressions, *arguments, context={"topic": topic, "country": "us"}
            )

    expect(page.locator("#features h3")).to_contain_text(["topic+", "countryNo gain"])
    topic_rows = page.get_by_role("region", name="topic").get_by_role("row")
    expect(topic_rows.filter(has_text="hiking")).to_contain_text("boots")
    expect(topic_rows.filter(has_text="music")).to_contain_text("tickets")
    expect(get_tile_value(page, "Winner")).to_have_text("By visitor")
