"""Click links and view links. A click link redirects only to its placement_path ad's URL."""

import time

import pytest

from tests.support.worker_pool import WorkerPool

AD_URL = "https://shop.example/spring?from=ad&q=a%20b#top"


@pytest.fixture
def placement(worker_pool):
    return worker_pool.create_placement({"a": {"url": AD_URL}})


@pytest.fixture
def get_locations(worker_pool, browser_client):
    """A function that follows a decision's link on each worker and returns the locations."""

    def follow_link(decision):
        responses = [
            browser_client.get(f"{url}/click/{decision['decision_id']}") for url in worker_pool.urls
        ]
        assert {(item.status_code, item.headers["cache-control"]) for item in responses} == {
            (302, "no-store")
        }
        return {response.headers["location"] for response in responses}

    return follow_link


def test_repeated_clicks_redirect_and_count_once(
    worker_pool, browser_client, placement, get_locations
):
    decision = worker_pool.choose_ad(placement)
    assert browser_client.get(decision["click_url"] + "?fbclid=1").headers["location"] == AD_URL
    assert get_locations(decision) == {AD_URL}
    assert worker_pool.send_feedback(decision).json() == {"status": "duplicate"}
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}


def test_view_counts_once_and_is_not_a_click(worker_pool, browser_client, placement):
    decision = worker_pool.choose_ad(placement)
    responses = [
        send(decision["view_url"]).json() for send in (browser_client.get, browser_client.post)
    ]
    assert responses == [{"status": "recorded"}, {"status": "duplicate"}]
    assert (
        worker_pool.get_counts(placement, "views"),
        worker_pool.get_stats(placement)["clicks"],
    ) == ({"a": 1}, 0)
    assert worker_pool.send_feedback(decision).json() == {"status": "recorded"}


def test_expired_click_redirects_without_counting(
    worker_pool, browser_client, placement, get_locations
):
    worker_pool.set_clock(time.time() - 86_400 - 60)
    decision = worker_pool.choose_ad(placement)
    worker_pool.set_clock(0)
    assert get_locations(decision) == {AD_URL}
    assert browser_client.post(decision["view_url"]).status_code == 410
    assert worker_pool.get_counts(placement, "clicks") == {"a": 0}


@pytest.mark.parametrize(
    ("method", "path", "body", "clicks"),
    [
        ("PATCH", "/ads/a", {"paused": True}, 1),
        ("POST", "/reset", None, 0),
        ("POST", "/reset?purge=true", None, 0),
        ("DELETE", "/ads/a", None, 0),
        ("DELETE", "/ads/a?purge=true", None, 0),
        ("DELETE", "", None, 0),
    ],
)
def test_click_redirects_after_an_edit(
    worker_pool, placement, get_locations, method, path, body, clicks
):
    decision, placement_path = worker_pool.choose_ad(placement), f"/placements/{placement}"
    worker_pool.http.request(method, placement_path + path, json=body).raise_for_status()
    assert get_locations(decision) == {AD_URL}
    worker_pool.http.put(
        placement_path, json={"ads": {"b": {"url": "https://other.example"}}}
    ).raise_for_status()
    assert get_locations(decision) == {AD_URL}
    assert worker_pool.get_stats(placement)["clicks"] == clicks


def test_link_never_redirects_to_an_ad_that_reuses_its_number(
    worker_pool, browser_client, placement
):
    decision, placement_path = worker_pool.choose_ad(placement), f"/placements/{placement}"
    worker_pool.http.delete(placement_path + "?purge=true").raise_for_status()
    worker_pool.http.put(
        placement_path, json={"ads": {"b": {"url": "https://other.example"}}}
    ).raise_for_status()
    assert browser_client.get(decision["click_url"]).headers.get("location") in (AD_URL, None)


def test_link_redirects_to_the_updated_url(worker_pool, placement, get_locations):
    decision = worker_pool.choose_ad(placement)
    get_locations(decision)
    worker_pool.http.patch(
        f"/placements/{placement}/ads/a", json={"url": "https://shop.example/été 1"}
    )
    assert get_locations(decision) == {"https://shop.example/%C3%A9t%C3%A9%201"}


def test_ad_without_url_has_no_click_url(worker_pool, browser_client):
    decision = worker_pool.choose_ad(worker_pool.create_placement(["a"]))
    assert "click_url" not in decision
    assert browser_client.get(decision["view_url"].replace("/view/", "/click/")).status_code == 404


def test_modified_link_gets_400(worker_pool, browser_client, placement):
    other_placement = worker_pool.create_placement({"a": {"url": "https://other.example"}})
    decision_id = worker_pool.choose_ad(placement)["decision_id"]
    edits = [
        decision_id[:index] + ("B" if character == "A" else "A") + decision_id[index + 1 :]
        for index, character in enumerate(decision_id)
    ]
    edits += [decision_id[:length] for length in range(0, len(decision_id), 7)]
    edits += [
        decision_id.replace(placement, other_placement, 1),
        decision_id + "A",
        decision_id + "%0A",
        "%FF%00",
        "é" * 70,
    ]
    edits += [decision_id + "/https://other.example", "x" * 5000]
    for kind in ("click", "view"):
        for edit in edits:
            response = browser_client.get(f"{worker_pool.urls[0]}/{kind}/{edit}")
            assert (response.status_code, response.json()["code"]) == (
                400,
                "invalid_decision_id",
            ), edit
    assert [worker_pool.get_stats(placement)[metric] for metric in ("clicks", "views")] == [0, 0]
    response = browser_client.get(
        f"{worker_pool.urls[0]}/click/{decision_id}?url=https://other.example"
    )
    assert response.headers["location"] == AD_URL


def test_click_redirects_while_redis_is_down(redis_server, browser_client):
    with WorkerPool(redis_server.url, size=1, public_url="https://news.example/ads/") as pool:
        decision = pool.choose_ad(pool.create_placement({"a": {"url": AD_URL}}))
        assert decision["click_url"] == f"https://news.example/ads/click/{decision['decision_id']}"
        redis_server.kill()
        assert (
            pool.http.post("/choose", json={"placement": decision["placement"]}).status_code == 503
        )
        response = browser_client.get(f"{pool.urls[0]}/click/{decision['decision_id']}")
    assert (response.status_code, response.headers["location"]) == (302, AD_URL)


@pytest.mark.parametrize(
    ("forwarded", "expected_base_url"),
    [
        ({}, "http://ads.example:81"),
        ({"proto": "https, http", "host": "a.example, b.example"}, "https://a.example"),
        ({"host": "[::1]:8", "prefix": "/x/y/"}, "http://[::1]:8/x/y"),
        ({"proto": "javascript", "host": 'a"b', "prefix": '/"x'}, "http://localhost"),
    ],
)
def test_links_use_the_forwarded_base_url(worker_pool, placement, forwarded, expected_base_url):
    headers = {f"x-forwarded-{name}": value for name, value in forwarded.items()}
    response = worker_pool.http.get(
        f"/choose?placement={placement}", headers=headers | {"host": "ads.example:81"}
    )
    assert (
        response.json()["view_url"] == f"{expected_base_url}/view/{response.json()['decision_id']}"
    )


@pytest.mark.parametrize(
    "headers",
    [{"sec-purpose": "prefetch"}, {"sec-purpose": "prefetch;prerender"}, {"x-moz": "prefetch"}],
)
def test_prefetch_gets_503_so_that_the_click_is_requested_again(
    worker_pool, browser_client, placement, headers
):
    click_url = worker_pool.choose_ad(placement)["click_url"]
    response = browser_client.get(click_url, headers=headers)
    assert (response.status_code, response.json()["code"]) == (503, "prefetch_rejected")
    assert "location" not in response.headers
    stats = worker_pool.get_stats(placement)
    assert (stats["clicks"], stats["ignored"]) == (0, {"prefetch": 1})
    assert browser_client.get(click_url).headers["location"] == AD_URL
    assert worker_pool.get_stats(placement)["clicks"] == 1


def test_post_records_a_click_on_an_ad_without_url(worker_pool, browser_client):
    placement = worker_pool.create_placement(["a"])
    url = f"{worker_pool.urls[0]}/click/{worker_pool.choose_ad(placement)['decision_id']}"
    responses = [
        browser_client.post(url, headers={"origin": "https://news.example"} | headers)
        for headers in ({"user-agent": "ExampleBot/1.0"}, {"sec-fetch-dest": "empty"}, {})
    ]
    statuses = [response.json()["status"] for response in responses]
    assert statuses == ["ignored", "recorded", "duplicate"]
    assert responses[1].headers["access-control-allow-origin"] == "https://news.example"
    stats = worker_pool.get_stats(placement)
    assert (stats["clicks"], stats["ignored"]) == (1, {"crawler": 1})
    assert browser_client.post(url[:-1]).status_code == 400


@pytest.mark.parametrize(("suffix", "status"), [("", 404), ("A", 400)])
def test_failed_click_link_shows_a_browser_an_html_page(
    worker_pool, browser_client, suffix, status
):
    decision = worker_pool.choose_ad(worker_pool.create_placement(["a"]))
    url = f"{worker_pool.urls[0]}/click/{decision['decision_id']}{suffix}"
    response = browser_client.get(url, headers={"accept": "text/html,*/*;q=0.8"})
    assert response.status_code == status
    assert response.headers["content-type"].startswith("text/html")
    assert "link is unavailable" in response.text
