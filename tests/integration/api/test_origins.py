"""Which origins and keys may call the serving paths."""

import pytest

from adbandit.api.config import ApiKeys
from tests.integration.api.conftest import AD_URL, GOOGLEBOT, LISTED_ORIGIN
from tests.support.servers import ADMIN_HEADERS, ADMIN_KEY
from tests.support.worker_pool import WorkerPool


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://news.example"},
        {"origin": LISTED_ORIGIN + ":8443"},
        {"origin": LISTED_ORIGIN + ".other.example"},
        {"origin": "http://127.0.0.1"},
        {"origin": "null"},
        {"origin": "https://other.example", "user-agent": GOOGLEBOT},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
    ],
)
def test_unlisted_origin_gets_403_and_counts_nothing(worker_pool, placement, post_choose, headers):
    response = post_choose(headers)
    assert (response.status_code, response.json()["code"]) == (403, "origin_not_allowed")
    assert "access-control-allow-origin" not in response.headers
    stats = worker_pool.get_stats(placement)
    assert (stats["impressions"], stats["ignored"]) == (0, {})


@pytest.mark.parametrize(
    ("configured_origin", "origin"),
    [
        ("HTTPS://News.Example:443/", LISTED_ORIGIN),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("*", "https://any.example"),
    ],
)
def test_listed_origin_may_read_the_response(
    worker_pool, placement, post_choose, configured_origin, origin
):
    worker_pool.http.patch(
        f"/placements/{placement}", json={"origins": [configured_origin]}
    ).raise_for_status()
    response = post_choose({"origin": origin})
    assert (response.json()["ad_id"], response.headers["access-control-allow-origin"]) == (
        "a",
        origin,
    )


def test_own_origin_needs_no_listing_and_preflight_counts_nothing(
    worker_pool, browser_client, placement, post_choose
):
    assert post_choose({"origin": worker_pool.urls[0]}).json()["ad_id"] == "a"
    headers = {"origin": LISTED_ORIGIN, "access-control-request-headers": "content-type"}
    response = browser_client.options(
        f"{worker_pool.urls[0]}/choose?placement={placement}", headers=headers
    )
    assert response.headers["access-control-allow-origin"] == LISTED_ORIGIN
    assert "content-type" in response.headers["access-control-allow-headers"]
    assert worker_pool.get_counts(placement) == {"a": 1}


def test_serving_key_or_listed_origin_is_required_once_the_key_is_set(redis_server, browser_client):
    keys = ApiKeys(admin_key=ADMIN_KEY, serving_key="serve")
    with WorkerPool(redis_server.url, size=1, keys=keys) as pool:
        [url], key = pool.urls, {"authorization": "Bearer serve"}
        slot = {"placement": pool.create_placement({"a": {"url": AD_URL}}, origins=[LISTED_ORIGIN])}
        for headers, status in [
            (key, 200),
            ({"origin": LISTED_ORIGIN}, 200),
            ({}, 401),
            ({"authorization": "Bearer wrong"}, 401),
            ({"sec-fetch-site": "same-origin"}, 401),
            ({"origin": url}, 403),
            ({"origin": "https://other.example"}, 403),
        ]:
            for path, body in [("/choose", slot), ("/choose/batch", {"slots": [slot]})]:
                assert (
                    browser_client.post(url + path, json=body, headers=headers).status_code
                    == status
                )
        assert pool.get_counts(slot["placement"]) == {"a": 4}

        decision = pool.choose_ad(slot["placement"])
        body = {"decision_id": decision["decision_id"]}
        assert (
            browser_client.post(
                url + "/feedback", json=body, headers={"origin": LISTED_ORIGIN}
            ).status_code
            == 401
        )
        assert browser_client.post(decision["view_url"]).json() == {"status": "recorded"}
        assert browser_client.get(decision["click_url"]).status_code == 302
        assert (
            browser_client.post(url + "/feedback", json=body, headers=key).json()["status"]
            == "duplicate"
        )


def post_to_serving_paths(pool, client, headers):
    """Return the set of statuses from /choose, /choose/batch and /feedback."""
    slot = {"placement": pool.create_placement("a", origins=[LISTED_ORIGIN])}
    feedback = {"decision_id": pool.choose_ad(**slot)["decision_id"]}
    bodies = {"/choose": slot, "/choose/batch": {"slots": [slot]}, "/feedback": feedback}
    return {
        client.post(pool.urls[0] + path, json=body, headers=headers).status_code
        for path, body in bodies.items()
    }


@pytest.mark.parametrize(
    "proxy_headers",
    [
        {"x-forwarded-for": "203.0.113.7"},
        {"x-forwarded-proto": "https"},
        {"forwarded": "for=203.0.113.7"},
        {"x-real-ip": "203.0.113.7"},
    ],
)
def test_forwarded_request_needs_a_key_or_a_listed_origin(
    worker_pool, browser_client, proxy_headers
):
    for headers, expected_status in [
        ({}, 401),
        ({"sec-fetch-site": "same-origin"}, 401),
        ({"origin": worker_pool.urls[0], "sec-fetch-site": "same-origin"}, 403),
        ({"origin": LISTED_ORIGIN}, 200),
        (ADMIN_HEADERS, 200),
    ]:
        statuses = post_to_serving_paths(worker_pool, browser_client, proxy_headers | headers)
        assert statuses == {expected_status}, headers


@pytest.mark.parametrize(
    ("config", "headers", "expected_status"),
    [
        ({"public_url": "https://ads.example"}, {}, 401),
        ({"public_url": "http://localhost:8000"}, {}, 200),
        ({"public_url": "https://ads.example", "open": True}, {"via": "1.1 proxy"}, 200),
        ({"open": True, "keys": ApiKeys(admin_key=ADMIN_KEY, serving_key="serve")}, {}, 401),
    ],
)
def test_public_url_requires_a_key_unless_open(
    redis_server, browser_client, config, headers, expected_status
):
    with WorkerPool(redis_server.url, size=1, **config) as pool:
        assert post_to_serving_paths(pool, browser_client, headers) == {expected_status}
