"""The dashboard's buttons and forms."""

import csv

import pytest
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
from tests.support.traffic import generate_impressions


def download_report(page):
    with page.expect_download() as download:
        submit_dialog(page, "Download CSV")
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def test_ad_is_added_edited_paused_and_deleted(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement([])
    open_dashboard(placement)
    open_dialog(page, "Add the first ad")
    submit_dialog(page, "Add", id="sale", title="Sale", url="https://shop.example/", value=2.5)
    expect(get_row(page, "sale")).to_contain_text("Serving")

    open_dialog(page, "Edit sale")
    fill_fields(page, {"frequency_cap.impressions": 3})
    submit_dialog(page, "Save", title="", starts_at="2999-01-01", min_share=7)
    expect(get_row(page, "sale")).to_contain_text("Not started")
    ad = worker_pool.http.get(f"/placements/{placement}/ads/sale").json()
    assert "title" not in ad
    assert ad["frequency_cap"] == {"impressions": 3, "per_s": 86_400}
    assert (ad["value"], ad["min_share"]) == (2.5, 0.07)

    click_button(page, "Pause sale")
    expect(get_row(page, "sale")).to_contain_text("Paused")
    open_dialog(page, "Edit sale")
    click_button(page, "Delete…")
    submit_dialog(page, "Delete")
    expect(page.get_by_text("No ads yet")).to_be_visible()


def test_policy_is_changed_report_downloaded_and_reset_confirmed(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["a", "b"])
    run_in_thread(generate_impressions, worker_pool, placement, "a", 7, 2)
    open_dashboard(placement)
    open_dialog(page, "Settings").locator('[name="policy.name"]').select_option("etc")
    submit_dialog(page, "Save", **{"policy.pulls": 50, "holdout": 10})
    expect(page.locator("#policy")).to_contain_text("exploring: each ad is served 50 times")
    settings = worker_pool.http.get(f"/placements/{placement}").json()
    assert (settings["policy"], settings["holdout"]) == ({"name": "etc", "pulls": 50}, 0.1)

    open_dialog(page, "Report")
    [row] = download_report(page)
    assert (row["ad"], row["impressions"], row["clicks"]) == ("a", "7", "2")

    dialog = open_dialog(page, "Reset")
    page.keyboard.press("Enter")  # The initial focus is on Cancel.
    expect(dialog).to_be_hidden()
    assert worker_pool.get_stats(placement)["impressions"] == 7
    open_dialog(page, "Reset")
    submit_dialog(page, "Reset")
    expect(get_tile_value(page, "Impressions")).to_have_text("0")


def test_report_offers_the_advertisers_as_a_list(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement({"a": {"advertiser": "Acme"}, "b": {}})
    for ad_id in "ab":
        worker_pool.choose_ad(placement, include=[ad_id])
    open_dashboard(placement)
    open_dialog(page, "Report").locator("select[name=advertiser]").select_option("Acme")
    assert [(row["ad"], row["advertiser"]) for row in download_report(page)] == [("a", "Acme")]


def test_creation_does_not_overwrite_a_concurrently_created_id(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["a"])
    open_dashboard(placement)
    for button, submit_button, collection, field, value in [
        ("Add an ad", "Add", f"/placements/{placement}/ads", "title", "Theirs"),
        ("New placement", "Create", "/placements", "timezone", "Europe/Paris"),
    ]:
        new_id = f"{placement}-new"
        open_dialog(page, button)
        worker_pool.http.put(f"{collection}/{new_id}", json={field: value}).raise_for_status()
        fill_fields(page, {"id": new_id, field: "Asia/Tokyo"})
        click_button(page, submit_button)
        expect(get_form_error(page)).to_have_text(f'Id: "{new_id}" already exists.')
        assert worker_pool.http.get(f"{collection}/{new_id}").json()[field] == value
        click_button(page, "Cancel")


def test_stale_edit_is_refused_and_keeps_the_input(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["a"])
    path = f"/placements/{placement}/ads/a"
    open_dashboard(placement)
    dialog = open_dialog(page, "Edit a")
    worker_pool.http.patch(path, json={"title": "Theirs", "text": "Set concurrently"})
    fill_fields(page, {"title": "Mine"})
    click_button(page, "Save")
    expect(get_form_error(page)).to_contain_text("Not saved: “Title”, “Text” changed elsewhere")
    assert worker_pool.http.get(path).json()["title"] == "Theirs"
    expect(dialog.locator("[name=text]")).to_have_value("Set concurrently")
    submit_dialog(page, "Save")
    ad = worker_pool.http.get(path).json()
    assert (ad["title"], ad["text"]) == ("Mine", "Set concurrently")


def test_stale_delete_is_refused_and_cancel_returns_to_the_form(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["a"])
    path = f"/placements/{placement}/ads/a"
    open_dashboard(placement)
    dialog = open_dialog(page, "Edit a")
    fill_fields(page, {"text": "Unsaved"})
    worker_pool.http.patch(path, json={"title": "Theirs"})
    click_button(page, "Delete…")
    click_button(page, "Delete")
    expect(get_form_error(page)).to_contain_text("Not deleted")
    assert worker_pool.http.get(path).status_code == 200
    click_button(page, "Cancel")
    expect(dialog.locator("[name=text]")).to_have_value("Unsaved")


def test_edit_of_an_ad_does_not_block_saving_the_placement(page, worker_pool, open_dashboard):
    placement = worker_pool.create_placement(["a"])
    open_dashboard(placement)
    open_dialog(page, "Settings")
    worker_pool.http.patch(f"/placements/{placement}/ads/a", json={"paused": True})
    submit_dialog(page, "Save", holdout=5)
    assert worker_pool.http.get(f"/placements/{placement}").json()["holdout"] == 0.05


@pytest.mark.parametrize("click_count", [1, 2], ids=["separate clicks", "double click"])
def test_two_quick_clicks_pause_one_ad_once(page, worker_pool, open_dashboard, click_count):
    placement = worker_pool.create_placement(["a", "b"])
    worker_pool.choose_ad(placement, include=["a"])
    writes = []
    page.on("request", lambda request: request.method == "PATCH" and writes.append(request.url))
    page.clock.install()
    open_dashboard(placement)
    page.get_by_label("Order").select_option("Largest share")
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 60)  # No time passes between clicks.
    click_button(page, "Pause a")
    expect(get_row(page, "a")).to_contain_text("Paused")
    page.mouse.down(click_count=click_count)
    page.mouse.up(click_count=click_count)

    worker_pool.choose_ad(placement), worker_pool.choose_ad(placement)
    page.clock.resume()
    expect(get_tile_value(page, "Impressions")).to_have_text("3")
    assert writes == [f"{worker_pool.urls[0]}/placements/{placement}/ads/a"]
    # "b" now has the larger share, but rows do not move while one has the pointer or the focus.
    expect(page.locator("#ads strong")).to_have_text(["a", "b"])
    page.get_by_role("heading", name="Ads").click()
    expect(page.locator("#ads strong")).to_have_text(["b", "a"])


def test_dialog_cannot_be_dismissed_during_a_save(page, worker_pool, open_dashboard):
    open_dashboard(worker_pool.create_placement(["a"]))
    dialog = open_dialog(page, "Edit a")
    held_routes = []
    page.route("**/ads/a", lambda route: held_routes.append(route), times=1)
    fill_fields(page, {"title": "Sale"})
    with page.expect_request("**/ads/a"):
        click_button(page, "Save")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(dialog).to_be_visible()
    held_routes[0].continue_()
    expect(dialog).to_be_hidden()
    expect(get_row(page, "a")).to_contain_text("Sale")


@pytest.mark.parametrize(
    ("button", "values", "expected_message"),
    [
        ("Edit a", {"starts_at": "2999-02-01", "ends_at": "2999-01-01"}, "“Starts”"),
        ("Edit a", {"frequency_cap.per_s": 60}, "Impressions per user: required when"),
        ("Edit a", {"frequency_cap.impressions": 0}, "Impressions per user: should be"),
        ("Edit a", {"data": "{"}, "Data (JSON): should be valid JSON"),
        ("Settings", {"origins": "news.example"}, "Origins: should"),
        ("Settings", {"segments": "a/b"}, "Segments: should have only letters"),
        ("Settings", {"reward_window_s": 0}, "Reward window (seconds): should be greater than 0"),
    ],
)
def test_form_error_uses_the_field_label(
    page, worker_pool, open_dashboard, button, values, expected_message
):
    open_dashboard(worker_pool.create_placement(["a"]))
    dialog = open_dialog(page, button)
    fill_fields(page, values)
    click_button(page, "Save")
    expect(get_form_error(page)).to_contain_text(expected_message)
    expect(get_form_error(page)).not_to_contain_text("_")
    for name, value in values.items():
        expect(dialog.locator(f'[name="{name}"]')).to_have_value(str(value))
