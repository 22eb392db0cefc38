"""Context in bodies, queries and batches, and the derived keys `device` and `country`."""

import pytest

from adbandit.api.device_detection import classify_device
from tests.support.servers import BROWSER_USER_AGENT, ServerProcess

WEBKIT = "AppleWebKit/537.36 (KHTML, like Gecko) Chrome/142.0.0.0"
IPHONE = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1 like Mac OS X) Version/18.1 Mobile/15E148"
IPAD = "Mozilla/5.0 (iPad; CPU OS 18_1 like Mac OS X) CriOS/142.0 Mobile/15E148 Safari/604.1"
TARGETING_BY_AD = {
    "us": {"country": ["US"]},
    "sql": {"topic": ["sql"]},
    "mobile": {"device": ["mobile"]},
    "desktop": {"device": ["desktop"]},
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """A client of a server whose placement "default" has the ads of TARGETING_BY_AD."""
    data_directory = tmp_path_factory.mktemp("data")
    with ServerProcess("--data", data_directory, ADBANDIT_COUNTRY_HEADER="CF-IPCountry") as server:
        ads = {ad: {"targeting": targeting} for ad, targeting in TARGETING_BY_AD.items()}
        server.http.put("/placements/default", json={"ads": ads}).raise_for_status()
        yield server.http


@pytest.mark.parametrize(
    ("user_agent", "expected_device"),
    [
        (IPHONE, "mobile"),
        (f"Mozilla/5.0 (Linux; Android 10; K) {WEBKIT} Mobile Safari/537.36", "mobile"),
        ("Dalvik/2.1.0 (Linux; U; Android 14; Pixel 8 Build/AP2A)", "mobile"),
        (IPAD, "tablet"),
        (f"Mozilla/5.0 (Linux; Android 10; K) {WEBKIT} Safari/537.36", "tablet"),
        ("Mozilla/5.0 (Android 14; Tablet; rv:133.0) Gecko/133.0 Firefox/133.0", "tablet"),
        (f"Mozilla/5.0 (Windows NT 10.0; Win64; x64) {WEBKIT} Safari/537.36", "desktop"),
        (f"Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) {WEBKIT} Safari/537.36", "desktop"),
        (f"Mozilla/5.0 (X11; CrOS x86_64 14541.0.0) {WEBKIT} Safari/537.36", "desktop"),
        ("python-requests/2.32", None),
        ("", None),
    ],
)
def test_device_is_derived_from_the_user_agent(user_agent, expected_device):
    assert classify_device(user_agent) == expected_device


@pytest.mark.parametrize(
    ("query", "fields", "headers", "expected_ad"),
    [
        ("", {}, {}, None),
        ("context.Country=us", {"context": {"Country": "us"}}, {}, "us"),
        ("context.topic=go,%20SQL", {"context": {"topic": ["go", "SQL"]}}, {}, "sql"),
        ("context.topic=sql&context.topic=go", {"context": {"topic": ["sql", 7, True]}}, {}, "sql"),
        ("", {}, {"cf-ipcountry": "US"}, "us"),
        ("context.country=FR", {"context": {"country": "FR"}}, {"cf-ipcountry": "US"}, None),
        ("", {}, {"user-agent": IPHONE}, "mobile"),
        ("user_agent=iPhone", {"user_agent": IPHONE}, {"user-agent": BROWSER_USER_AGENT}, "mobile"),
        (
            "context.device=desktop",
            {"context": {"device": "desktop"}},
            {"user-agent": IPHONE},
            "desktop",
        ),
    ],
)
def test_every_path_applies_the_same_context(http, query, fields, headers, expected_ad):
    assert http.get(f"/choose?{query}", headers=headers).json()["ad_id"] == expected_ad
    assert http.post("/choose", json=fields, headers=headers).json()["ad_id"] == expected_ad
    batch = http.post("/choose/batch", json={"slots": [{}], **fields}, headers=headers).json()
    assert batch["decisions"][0]["ad_id"] == expected_ad
    ads = http.get(f"/placements/default/explain?{query}", headers=headers).json()["ads"]
    assert [ad["ad_id"] for ad in ads if ad["eligible"]] == ([expected_ad] if expected_ad else [])


def test_query_and_body_contexts_are_merged(http):
    body = {"context": {"topic": "sql"}}
    assert http.post("/choose?context.topic=go", json=body).json()["ad_id"] == "sql"
    assert http.post("/choose?context.country=US&exclude=sql", json=body).json()["ad_id"] == "us"


def test_slot_context_overrides_the_batch_context_key_by_key(http):
    slots = [
        {"context": {"COUNTRY": "FR"}, "include": ["us"]},
        {"context": {"country": "FR"}},
        {"include": ["us"]},
    ]
    body = {"slots": slots, "context": {"country": "US", "topic": "sql"}}
    decisions = http.post("/choose/batch", json=body).json()["decisions"]
    assert [decision["ad_id"] for decision in decisions] == [None, "sql", "us"]


def build_context(prefix, key_count):
    return {f"{prefix}{index}": "value" for index in range(key_count)}


@pytest.mark.parametrize(
    ("path", "body", "expected_field", "expected_text"),
    [
        ("/choose", {"context": {"topic": "x" * 65}}, "context.topic", "xxx"),
        ("/choose", {"context": {"topic": ["sql", None]}}, "context.topic", "['sql', None]"),
        ("/choose?context.topic=" + "x," * 100, {}, "context.topic", "'x'"),
        ("/choose?context=US", {}, "context", "context.KEY=VALUE"),
        ("/choose/batch", {"slots": [{"context": {"a": {}}}]}, "slots.0.context.a", "string"),
        (
            "/choose/batch",
            {"slots": [{"context": build_context("a", 32)}], "context": build_context("b", 32)},
            "context",
            "at most",
        ),
    ],
)
def test_invalid_context_gets_422_that_names_the_field(
    http, path, body, expected_field, expected_text
):
    response = http.post(path, json=body)
    assert response.status_code == 422
    [error] = response.json()["errors"]
    assert error["field"] == expected_field and expected_text in error["message"]
