"""Every operation in the OpenAPI schema, under every role.

A new route fails here unless it needs a read key (GET) or an admin key, or is listed below.
"""

import itertools
import re

import httpx
import pytest

from tests.support.servers import ServerProcess

KEYLESS_PATHS = {
    "/healthz",
    "/readyz",
    "/click/{decision_id}",
    "/view/{decision_id}",
    "/conversion",
}
SERVING_PATHS = {"/choose", "/choose/batch", "/feedback"}
ADVERTISER_PATHS = {
    "/report",
    "/placements/{placement}/report",
    "/advertisers",
    "/campaigns",
    "/campaigns/{campaign}",
    "/campaigns/{campaign}/stats",
    "/campaign-stats",
    "/invoices",
}
ADMIN_ONLY_PATHS = {"/placements/{placement}/export"}
UNDOCUMENTED_OPERATIONS = [("get", "/dashboard/session"), ("get", "/dashboard/history")]

# Every identifier of the other advertiser contains "rival". The name is close to the permitted
# one, so that a spelling suggestion would reveal it.
ADS = {
    "acme-ad": {"advertiser": "Acme", "value": 1},
    "rival-ad": {"advertiser": "Acme rival", "value": 1},
}
CAMPAIGNS = {"acme-spring": "Acme", "rival-spring": "Acme rival"}
PATH_VALUES = {
    "campaign": list(CAMPAIGNS),
    "placement": ["default"],
    "ad": list(ADS),
    "decision_id": ["invalid"],
    "user": ["ann"],
}
QUERIES = ["", "per=advertiser", "format=csv", "advertiser=Acme rival", "advertiser=Acme riva"]
ALL_DATES = "since=2000-01-01&until=2999-01-01"
QUERIES += [f"{ALL_DATES}&{query}" for query in ("", "advertiser=Acme rival")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess("--data", tmp_path_factory.mktemp("data")) as server:
        server.http.put("/placements/default", json={"ads": ADS}).raise_for_status()
        for campaign, advertiser in CAMPAIGNS.items():
            fields = {
                "advertiser": advertiser,
                "placements": ["default"],
                "cpm": 5,
                "ads": {"a": {}},
            }
            server.http.put(f"/campaigns/{campaign}", json=fields).raise_for_status()
        for ad in [*ADS, *(f"{campaign}.a" for campaign in CAMPAIGNS)]:
            server.http.post("/choose", json={"include": [ad]}).raise_for_status()
        yield server


def is_permitted(role, method, path):
    if path in KEYLESS_PATHS or role == "admin":
        return True
    if path in SERVING_PATHS:
        return role == "serving"
    if method != "get" or role is None or path in ADMIN_ONLY_PATHS:
        return False
    return (
        role == "read" or path == "/keys/current" or (role == "report" and path in ADVERTISER_PATHS)
    )


def list_requests(server, key_id):
    """Yield (method, path template, URL) for each operation and each value of its parameters."""
    paths = server.http.get("/openapi.json").json()["paths"]
    operations = [(method, path) for path in paths for method in paths[path]]
    values = PATH_VALUES | {"key_id": [key_id]}
    for method, path in operations + UNDOCUMENTED_OPERATIONS:
        names = re.findall(r"\{(\w+)}", path)
        for combination in itertools.product(*(values[name] for name in names)):
            yield method, path, path.format_map(dict(zip(names, combination, strict=True)))


def read_configuration(server):
    return [server.http.get(path).text for path in ("/keys", "/placements/default", "/campaigns")]


def create_client(server, key):
    headers = {"via": "1.1 proxy"}  # makes each request public
    if key:
        headers["authorization"] = f"Bearer {key['key']}"
    return httpx.Client(base_url=server.url, headers=headers, timeout=30)


@pytest.mark.parametrize(
    ("role", "advertiser"),
    [(None, None), ("serving", None), ("read", None), ("report", "Acme"), ("report", "Acme r")],
)
def test_role_reaches_only_its_operations_and_changes_nothing(server, role, advertiser):
    other_key = server.http.post("/keys", json={"role": "read"}).json()
    key = role and server.http.post("/keys", json={"role": role, "advertiser": advertiser}).json()
    configuration = read_configuration(server)
    with create_client(server, key) as client:
        for method, path, url in list_requests(server, other_key["id"]):
            body = {"slots": [{}]} if path == "/choose/batch" else {}
            response = client.request(method, url, json=body)
            assert (response.status_code != 401) == is_permitted(role, method, path), (method, url)
            assert response.status_code < 500, (method, url)
            if role == "report":
                for query in QUERIES:
                    text = client.request(method, f"{url}?{query}", json={}).text
                    # An error may repeat the identifier that the request itself supplied.
                    text = text.replace('there is no campaign \\"rival-spring', "")
                    assert "rival" not in text, (method, url, query)
    assert read_configuration(server) == configuration


def test_report_key_sees_its_own_rows_and_totals(server):
    key = server.http.post("/keys", json={"role": "report", "advertiser": "Acme"}).json()
    with create_client(server, key) as client:
        for query in ("", "?per=placement", "?advertiser=Acme"):
            expected = server.http.get("/report?advertiser=Acme").json()["total"]
            assert client.get(f"/report{query}").json()["total"] == expected
    assert 0 < expected["impressions"] < server.http.get("/report").json()["total"]["impressions"]


def test_stored_admin_key_reaches_every_operation(server):
    key = server.http.post("/keys", json={"role": "admin"}).json()
    with create_client(server, key) as client:
        for method, _, url in list_requests(server, "unknown"):
            assert client.request(method, url, json={}).status_code != 401, (method, url)
