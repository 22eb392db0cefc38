"""Invoices and credits through the HTTP API and the CLI."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.servers import ADMIN_KEY, RedisServer, ServerProcess, run_cli

TODAY = datetime.now(UTC).date()
SINCE, UNTIL = str(TODAY), str(TODAY + timedelta(days=1))  # the test may cross midnight
PERIOD_FLAGS = ["--since", SINCE, "--until", UNTIL]
CAMPAIGNS = {
    "spring": {"advertiser": "Acme", "cpm": 5.25},
    "launch": {"advertiser": "Birch\x1b[31m", "cpc": 0.4},
}


@pytest.fixture(scope="module")
def redis_url():
    with RedisServer() as server:
        yield server.url


@pytest.fixture(scope="module")
def server(redis_url):
    """A server on which each campaign has 4 impressions, each of them clicked."""
    with ServerProcess("--redis", redis_url) as server:
        server.http.put("/placements/default", json={}).raise_for_status()
        for campaign, fields in CAMPAIGNS.items():
            body = fields | {"placements": ["default"], "ads": {"a": {}}}
            server.http.put(f"/campaigns/{campaign}", json=body).raise_for_status()
            for _ in range(4):
                decision = server.http.post("/choose", json={"include": [f"{campaign}.a"]}).json()
                feedback = {"decision_id": decision["decision_id"]}
                server.http.post("/feedback", json=feedback).raise_for_status()
        yield server


def run_command(*arguments):
    result = run_cli(*arguments, ADBANDIT_ADMIN_KEY=ADMIN_KEY)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_invoices(server, **keywords):
    query = {"since": SINCE, "until": UNTIL}
    return server.http.get("/invoices", params=query, **keywords).raise_for_status().json()


def test_invoice_is_the_same_locally_and_remotely_and_shows_a_credit_once(server, redis_url):
    result = read_invoices(server)
    assert [invoice["total"] for invoice in result["invoices"]] == ["0.021", "1.60"]
    assert (
        json.loads(run_command("invoice", *PERIOD_FLAGS, "--json", "--redis", redis_url)) == result
    )

    outputs = []
    for target in (["--url", server.url], ["--redis", redis_url]):
        summary = run_command("void", "--campaign=launch", *PERIOD_FLAGS, "--reason=Bots", *target)
        assert summary.startswith("Credited 1.60")  # a retry reports the stored credit
        outputs.append(run_command("invoice", *PERIOD_FLAGS, *target))
    assert outputs[0] == outputs[1] and "\x1b" not in outputs[0]
    credit_line, total_line = outputs[0].splitlines()[-2:]
    assert "-1.60" in credit_line and credit_line.endswith(": Bots")
    assert total_line.split() == ["total", "0.00"]


def test_report_key_gets_only_its_own_invoice(server):
    key = server.http.post("/keys", json={"role": "report", "advertiser": "Acme"}).json()["key"]
    result = read_invoices(server, headers={"authorization": f"Bearer {key}"})
    assert [invoice["advertiser"] for invoice in result["invoices"]] == ["Acme"]
    assert result["total_micros"] == 21_000


def test_month_covers_its_first_to_its_last_day(server):
    result = json.loads(run_command("invoice", "--month=2024-02", "--json", "--url", server.url))
    assert (result["since"], result["until"], result["invoices"]) == (
        "2024-02-01",
        "2024-02-29",
        [],
    )


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        ("", "either month"),
        ("month=2027-03&since=2027-03-01", "either month"),
        ("month=March", "'March'"),
        ("month=2027-03&advertizer=Acme", "advertizer: unknown field"),
    ],
)
def test_invalid_query_gets_422(server, query, expected_text):
    response = server.http.get(f"/invoices?{query}")
    assert response.status_code == 422 and expected_text in response.json()["detail"]
