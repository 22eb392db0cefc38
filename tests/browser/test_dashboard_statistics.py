"""What the dashboard displays: tiles, charts and the table of ads."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import run_in_thread
from tests.support.dashboard import (
    click_button,
    get_row,
    get_tile,
    get_tile_value,
    open_dialog,
    read_chart,
    submit_dialog,
)
from tests.support.servers import wait_until
from tests.support.traffic import generate_impressions, get_future_hour


@pytest.fixture
def send_traffic(worker_pool):
    return lambda *arguments, **fields: run_in_thread(
        generate_impressions, worker_pool, *arguments, **fields
    )


def test_counts_winner_and_charts_follow_the_traffic(
    page, worker_pool, open_dashboard, send_traffic
):
    placement = worker_pool.create_placement(["a", "b"], policy="ucb")
    open_dashboard(placement)
    expect(page.get_by_text("Nothing has been served yet")).to_be_visible()
    expect(get_tile_value(page, "Winner")).to_have_text("Too early")
    for hour, impressions in ((1, 100), (2, 300)):
        worker_pool.set_clock(get_future_hour(hour))
        send_traffic(placement, "a", impressions, impressions // 2)
        send_traffic(placement, "b", 100, 10)
    expect(get_tile_value(page, "Clicks")).to_have_text("220")
    expect(get_tile_value(page, "Winner")).to_have_text("a")
    expect(get_row(page, "a")).to_contain_text("50.00%")
    expect(get_row(page, "b")).to_contain_text("bonus 0.225")  # sqrt(ln(2 × 601 / 0.05) / 200)
    wait_until(lambda: read_chart(page, "ctr-chart").get("b", [])[-1:] == [0.1])
    page.get_by_label("Range").select_option("48 hours")
    wait_until(lambda: read_chart(page, "share-chart") == {"a": [0.5, 0.75], "b": [0.5, 0.25]})


def test_charts_keep_the_history_after_a_reset(page, worker_pool, open_dashboard, send_traffic):
    placement = worker_pool.create_placement(
        [f"unserved{index}" for index in range(6)] + ["x", "y"]
    )
    worker_pool.set_clock(get_future_hour(0))
    send_traffic(placement, "x", 6)
    send_traffic(placement, "y", 2)
    open_dashboard(placement)
    open_dialog(page, "Reset")
    submit_dialog(page, "Reset")

    def check_history():
        expect(get_tile_value(page, "Impressions")).to_have_text("0")
        expect(page.locator("#share-chart")).to_be_visible()
        expect(page.get_by_text("Nothing has been served yet")).to_be_hidden()
        wait_until(lambda: read_chart(page, "share-chart") == {"x": [0.75], "y": [0.25]})

    check_history()
    page.reload()
    check_history()


def test_share_is_the_one_actually_served(page, worker_pool, open_dashboard):
    ads = {
        "capped": {"frequency_cap": {"impressions": 1, "per_s": 60}},
        "house": {"fallback": True},
    }
    placement = worker_pool.create_placement(ads)
    for _ in range(3):
        worker_pool.choose_ad(placement)
    open_dashboard(placement)
    expect(get_row(page, "capped").locator(".share")).to_have_text("0%")
    expect(get_row(page, "capped").locator(".status")).to_have_text("Known users only")
    expect(get_row(page, "house").locator(".share")).to_have_text("100%")
    expect(get_row(page, "house").locator(".status")).to_have_text("Serving as fallback")


def test_phase_is_that_of_the_segments_with_traffic(
    page, worker_pool, open_dashboard, send_traffic
):
    policy = {"name": "etc", "pulls": 3}
    placement = worker_pool.create_placement(["a", "b"], policy=policy, segments=["mobile", "tv"])
    send_traffic(placement, "a", 3, 3, segment="mobile")
    send_traffic(placement, "b", 3, segment="mobile")
    open_dashboard(placement)
    expect(page.locator("#policy")).to_have_text("Policy etc · pulls 3 · committed to a (mobile)")
    page.get_by_label("Segment").select_option("tv")
    expect(page.locator("#policy")).to_contain_text("exploring")


def test_lift_is_that_of_the_selected_segment(page, worker_pool, open_dashboard, send_traffic):
    placement = worker_pool.create_placement(["a", "b"], holdout=0.5, segments=["mobile", "tv"])
    send_traffic(placement, "a", 40, 20, segment="mobile")
    open_dashboard(placement)
    expect(get_tile(page, "Lift")).to_contain_text("vs. an even split")
    page.get_by_label("Segment").select_option("tv")
    expect(get_tile(page, "Lift")).not_to_contain_text("vs. an even split")
    page.get_by_label("Segment").select_option("mobile")
    expect(get_tile(page, "Lift")).to_contain_text("vs. an even split")


def test_keyboard_focus_survives_updates(page, worker_pool, open_dashboard, send_traffic):
    placement = worker_pool.create_placement(["a", "b"])
    open_dashboard(placement)
    expect(get_row(page, "b")).to_be_visible()
    page.get_by_role("button", name="Add an ad").focus()
    for _ in range(4):  # the sort menu, both buttons of "a", then the first button of "b"
        page.keyboard.press("Tab")
    send_traffic(placement, "b", 5)
    expect(get_tile_value(page, "Impressions")).to_have_text("5")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Resume b")).to_be_focused()


def test_ad_text_is_escaped_and_images_load_only_on_request(
    page, worker_pool, advertiser_site, open_dashboard
):
    markup, requested_urls = '<img src=x onerror="document.title=1"><b>bold</b>', []
    page.on("request", lambda request: requested_urls.append(request.url))
    ad = dict.fromkeys(["title", "text", "advertiser"], markup)
    placement = worker_pool.create_placement({"a": ad | {"image": f"{advertiser_site.url}/ad.svg"}})
    page.goto(f"{worker_pool.urls[0]}/docs")
    expect(page.get_by_role("link", name="/choose").first).to_be_visible()
    open_dashboard(placement)
    expect(get_row(page, "a").locator("strong")).to_have_text(markup)
    assert not get_row(page, "a").locator("img, b").count()
    assert all(url.startswith(worker_pool.urls[0]) for url in requested_urls)
    page.get_by_label("Load images").check()
    wait_until(lambda: advertiser_site.requested_paths == ["/ad.svg"])


@pytest.mark.parametrize("width", [360, 1000, 1280])
def test_thousand_long_ads_fit_the_viewport_and_are_searchable(
    page, worker_pool, open_dashboard, width
):
    long_ad = {"title": "W" * 200, "text": "long words " * 200, "advertiser": "A" * 200}
    ads = {f"{'x' * 60}{index}": long_ad for index in range(1000)}
    placement = worker_pool.create_placement(ads, policy="ucb")
    worker_pool.choose_ad(placement)
    page.set_viewport_size({"width": width, "height": 800})
    open_dashboard(placement)
    click_button(page, "Next")
    expect(page.get_by_text("21–40 of 1,000")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_label("Find an ad").fill("x999")
    expect(page.locator("#ads tbody tr")).to_have_count(1)
