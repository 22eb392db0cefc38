"""Requests from crawlers, scanners and prefetches are ignored."""

import pytest
from crawleruseragents import CRAWLER_USER_AGENTS_DATA

from adbandit.api.bot_filter import classify_user_agent
from tests.integration.api.conftest import AD_URL, GOOGLEBOT, LISTED_ORIGIN
from tests.support.servers import BROWSER_USER_AGENT

ANDROID_TEMPLATE = (
    "Mozilla/5.0 (Linux; Android 15; {}) AppleWebKit/537.36 Chrome/142.0 Mobile Safari/537.36"
)
BROWSER_USER_AGENTS = [
    BROWSER_USER_AGENT,
    "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1 like Mac OS X) Version/18.1 Mobile Safari/604.1",
    ANDROID_TEMPLATE.format("CUBOT KINGKONG"),
    ANDROID_TEMPLATE.format("CPH2557 Build/AP3A.240617.008; wv") + " Instagram 406.0",
    ANDROID_TEMPLATE.format("Pixel 10; wv") + " MetaIAB Facebook",
    ANDROID_TEMPLATE.format("CUBOT_X30; wv") + " Instagram 406.0 Android (33/13; CUBOT; X30)",
    ANDROID_TEMPLATE.format("fr-fr; Spider X5"),
    ANDROID_TEMPLATE.format("Phone1 Build/AB1; wv") + " Viber/23.0.0.0",
    ANDROID_TEMPLATE.format("Phone1; wv") + " WhatsApp/2.25",
    ANDROID_TEMPLATE.format("Phone1") + " SogouMobileBrowser/5.28",
    "Mozilla/5.0 (Téléphone 📱)",
]


def test_listed_crawlers_are_detected_and_browsers_are_not():
    examples = [
        user_agent for crawler in CRAWLER_USER_AGENTS_DATA for user_agent in crawler["instances"]
    ]
    missed = [user_agent for user_agent in examples if not classify_user_agent(user_agent)]
    assert len(examples) > 1500
    assert all(" Instagram " in user_agent or "MetaIAB" in user_agent for user_agent in missed), (
        missed
    )
    assert [
        user_agent for user_agent in BROWSER_USER_AGENTS if classify_user_agent(user_agent)
    ] == []


@pytest.mark.parametrize(
    ("method", "headers", "reason"),
    [
        ("GET", {"user-agent": GOOGLEBOT}, "crawler"),
        ("GET", {"user-agent": b"\xff Googlebot/2.1"}, "crawler"),
        ("GET", {"user-agent": "Slackbot-LinkExpanding 1.0"}, "crawler"),
        ("GET", {"user-agent": "curl/8.5.0"}, "crawler"),
        ("GET", {"user-agent": ""}, "no_user_agent"),
        ("GET", {"user-agent": "Mozilla/5.0 (compatible; ExampleBot/1.0)"}, "crawler"),
        ("GET", {"user-agent": "Barracuda Sentinel (EE)"}, "crawler"),
        ("GET", {"user-agent": "Microsoft Office Existence Discovery"}, "crawler"),
        ("GET", {"user-agent": "unlisted-http-client/0.1"}, "crawler"),
        ("GET", {"sec-fetch-dest": "image"}, "embedded"),
        ("HEAD", {}, "head_request"),
    ],
)
def test_automated_click_redirects_without_consuming_the_click(
    worker_pool, browser_client, placement, method, headers, reason
):
    click_url = worker_pool.choose_ad(placement)["click_url"]
    assert browser_client.request(method, click_url, headers=headers).headers["location"] == AD_URL
    stats = worker_pool.get_stats(placement)
    assert (stats["clicks"], stats["ignored"]) == (0, {reason: 1})
    browser_client.get(
        click_url, headers={"sec-fetch-dest": "document", "sec-fetch-site": "cross-site"}
    )
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}


def test_crawler_consumes_no_cap(worker_pool, browser_client):
    ad = {"max_impressions": 1, "frequency_cap": {"impressions": 1, "per_s": 60}}
    placement = worker_pool.create_placement({"a": ad}, origins=[LISTED_ORIGIN])
    body = {"slots": [{"placement": placement}] * 2, "user": "ann"}
    headers = {"origin": LISTED_ORIGIN, "user-agent": GOOGLEBOT}
    response = browser_client.post(
        worker_pool.urls[0] + "/choose/batch", json=body, headers=headers
    )
    assert [d["reason"] for d in response.json()["decisions"]] == ["crawler"] * 2
    assert worker_pool.choose_ad(placement, user="ann", user_agent=GOOGLEBOT)["decision_id"] is None
    assert worker_pool.get_stats(placement)["ignored"] == {"crawler": 2}
    assert worker_pool.choose_ad(placement, user="ann")["ad_id"] == "a"


@pytest.mark.parametrize(
    ("headers", "user_agent_field", "reason"),
    [
        ({"user-agent": "python-requests/2.32"}, None, None),
        ({"user-agent": GOOGLEBOT}, None, None),
        ({"user-agent": ""}, "", None),
        ({"user-agent": "curl/8.5.0"}, BROWSER_USER_AGENT, None),
        ({}, GOOGLEBOT, "crawler"),
        ({"user-agent": "node", "sec-fetch-mode": "cors"}, None, None),  # Node's built-in fetch
        ({"user-agent": "axios/1.7", "sec-fetch-mode": "cors"}, BROWSER_USER_AGENT, None),
        ({"user-agent": GOOGLEBOT, "sec-fetch-site": "same-origin"}, None, "crawler"),
        ({"user-agent": GOOGLEBOT, "origin": LISTED_ORIGIN}, BROWSER_USER_AGENT, "crawler"),
        ({"origin": LISTED_ORIGIN, "sec-purpose": "prefetch"}, None, "prefetch"),
    ],
)
def test_server_is_classified_by_field_and_browser_by_header(
    worker_pool, placement, post_choose, headers, user_agent_field, reason
):
    assert (
        post_choose(headers, user_agent=user_agent_field).raise_for_status().json().get("reason")
        == reason
    )
    assert worker_pool.get_counts(placement) == {"a": 0 if reason else 1}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"user-agent": GOOGLEBOT, "origin": LISTED_ORIGIN}, "ignored"),
        ({"user-agent": GOOGLEBOT}, "ignored"),
        ({"user-agent": "python-requests/2.32"}, "recorded"),
        ({"sec-fetch-dest": "image", "sec-fetch-site": "cross-site"}, "recorded"),
    ],
)
def test_views_are_accepted_from_browsers_and_servers(
    worker_pool, browser_client, placement, headers, status
):
    response = browser_client.get(worker_pool.choose_ad(placement)["view_url"], headers=headers)
    assert response.json() == {"status": status}
    assert worker_pool.get_counts(placement, "views") == {"a": int(status == "recorded")}


def test_feedback_is_never_filtered(worker_pool, browser_client, placement):
    body = {"decision_id": worker_pool.choose_ad(placement)["decision_id"]}
    headers = {"user-agent": GOOGLEBOT, "origin": LISTED_ORIGIN}
    response = browser_client.post(worker_pool.urls[0] + "/feedback", json=body, headers=headers)
    assert response.json() == {"status": "recorded"}


@pytest.mark.parametrize(
    "user_agent",
    [
        "Mozilla/5.0 (compatible; ExampleBot/1.0; +https://example.org/about)",
        "Mozilla/5.0 (compatible; example-crawler)",
        ANDROID_TEMPLATE.format("Pixel 10") + " ExampleSpider/2",
        "Mozilla/5.0 (X11) Example Link Scanner",
        "Viber",
    ],
)
def test_self_declared_bot_is_detected(user_agent):
    assert classify_user_agent(user_agent) == "crawler"


@pytest.mark.parametrize("user_agent", BROWSER_USER_AGENTS)
def test_browser_gets_an_ad_and_its_click_counts(
    worker_pool, browser_client, placement, user_agent
):
    decision = worker_pool.choose_ad(placement, user_agent=user_agent)
    browser_client.get(decision["click_url"], headers={"user-agent": user_agent.encode()})
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}
