"""One visitor's repeated clicks on one ad redirect, but are neither billed nor learned from."""

import csv
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import run_cli
from tests.support.traffic import get_future_hour

LANDING_URL = "https://shop.example/"
ADS = {ad: {"url": LANDING_URL, "value": 2} for ad in "ab"}


@pytest.fixture
def click_ad(worker_pool, browser_client):
    def choose_and_click(placement, ad="a", headers=None, **fields):
        decision = worker_pool.choose_ad(placement, include=[ad], **fields)
        response = browser_client.get(decision["click_url"], headers=headers)
        assert (response.status_code, response.headers["location"]) == (302, LANDING_URL)
        return decision

    return choose_and_click


def test_default_limit_is_three_clicks_per_user_and_ad(worker_pool, click_ad):
    placement = worker_pool.create_placement(ADS)
    with ThreadPoolExecutor(8) as executor:  # concurrently, over all workers
        list(executor.map(lambda _: click_ad(placement, user="repeater"), range(20)))
    click_ad(placement, "b", user="repeater")
    click_ad(placement, user="other")

    stats = worker_pool.get_stats(placement)
    assert [(ad["clicks"], ad["reward"]) for ad in stats["ads"]] == [(4, 4), (1, 1)]
    assert stats["ignored"] == {"click_limit": 17}
    assert worker_pool.http.get(f"/placements/{placement}/report").json()["total"]["earned"] == 10


def test_window_slides_and_a_limited_click_never_counts_later(worker_pool):
    placement = worker_pool.create_placement(["a"], click_limit={"clicks": 2, "per_s": 100})
    start, decisions, statuses = get_future_hour(1), [], []
    for offset_s in 0, 60, 99, 101, 159, 161:
        worker_pool.set_clock(start + offset_s)
        decisions.append(worker_pool.choose_ad(placement, user="u"))
        statuses.append(worker_pool.send_feedback(decisions[-1]).json()["status"])
    assert statuses == ["recorded", "recorded", "ignored", "recorded", "ignored", "recorded"]

    worker_pool.set_clock(start + 1000)
    assert worker_pool.send_feedback(decisions[2]).json()["status"] == "duplicate"
    assert worker_pool.get_stats(placement)["ignored"] == {"click_limit": 2}


def test_views_and_duplicate_clicks_do_not_use_the_limit(worker_pool, browser_client):
    placement = worker_pool.create_placement(ADS, click_limit={"clicks": 2})
    for _ in range(2):
        decision = worker_pool.choose_ad(placement, include=["a"], user="u")
        for url in "view_url", "click_url", "click_url":
            browser_client.get(decision[url])
    assert worker_pool.get_counts(placement, "clicks")["a"] == 2


@pytest.mark.parametrize(
    ("build_headers", "expected_clicks"),
    [
        (lambda index: {"x-forwarded-for": "203.0.113.7"}, 3),
        (lambda index: {"x-forwarded-for": f"10.0.0.{index}, 203.0.113.7, 198.51.100.{index}"}, 3),
        (lambda index: {"x-real-ip": "2001:db8::7"}, 3),
        (lambda index: {"x-forwarded-for": f"203.0.113.{index}, 198.51.100.1"}, 5),
        (lambda index: {"cf-connecting-ip": f"203.0.113.{index}", "x-real-ip": "198.51.100.1"}, 5),
        (lambda index: {"x-real-ip": "203.0.113.7", "user-agent": f"Mozilla/5.0 (X11) {index}"}, 5),
        (lambda index: {"x-forwarded-for": "unknown, 192.168.1.1, ::ffff:10.0.0.1"}, 5),
        (lambda index: {}, 5),
    ],
)
def test_visitor_without_user_is_public_address_and_user_agent(
    worker_pool, click_ad, build_headers, expected_clicks
):
    placement = worker_pool.create_placement(ADS)
    for index in range(5):
        click_ad(placement, headers=build_headers(index))
    assert worker_pool.get_counts(placement, "clicks")["a"] == expected_clicks


def test_feedback_from_a_server_is_not_limited_by_its_address(worker_pool):
    placement = worker_pool.create_placement(["a"])
    for _ in range(5):
        body = {"decision_id": worker_pool.choose_ad(placement)["decision_id"]}
        worker_pool.http.post("/feedback", json=body, headers={"x-forwarded-for": "203.0.113.7"})
    assert worker_pool.get_counts(placement, "clicks") == {"a": 5}


def test_false_disables_the_limit(worker_pool, click_ad):
    placement = worker_pool.create_placement(ADS, click_limit=False)
    for _ in range(5):
        click_ad(placement, headers={"x-forwarded-for": "203.0.113.7"}, user="u")
    assert worker_pool.get_counts(placement, "clicks")["a"] == 5
    assert worker_pool.http.get(f"/placements/{placement}").json()["click_limit"] is False


@pytest.mark.parametrize(
    ("click_limit", "field"), [({"clicks": 0}, "click_limit.clicks"), (True, "click_limit")]
)
def test_invalid_limit_returns_one_field_error(worker_pool, click_limit, field):
    response = worker_pool.http.put("/placements/invalid-limit", json={"click_limit": click_limit})
    assert response.status_code == 422
    assert [error["field"] for error in response.json()["errors"]] == [field]


@pytest.mark.parametrize("name_length", [60, 64])
def test_decision_id_with_user_stays_within_129_characters(worker_pool, name_length):
    placement = "n" * name_length
    worker_pool.http.put(f"/placements/{placement}", json={"ads": ADS}).raise_for_status()
    assert len(worker_pool.choose_ad(placement, user="u")["decision_id"]) <= 129


def test_export_reproduces_decision_ids_with_and_without_user(worker_pool, tmp_path):
    placement = worker_pool.create_placement(ADS, features=["topic"])

    async def choose_ad(post, index):
        user = {"user": f"u{index}"} if index % 3 == 1 else {}
        return await post("/choose", {"placement": placement, "context": {"topic": "x"}, **user})

    decisions = worker_pool.run_concurrent_requests(choose_ad, 60)
    decisions += worker_pool.run_concurrent_requests(choose_ad, 6, 1)
    run_cli("export", placement, "--redis", worker_pool.redis_url, "--out", tmp_path / "log.csv")
    with (tmp_path / "log.csv").open() as file:
        exported_ids = [row["decision_id"] for row in csv.DictReader(file)]
    assert sorted(exported_ids) == sorted(decision["decision_id"] for decision in decisions)
