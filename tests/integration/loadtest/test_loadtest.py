"""The load test and the Locust file, against a real service."""

import csv
import json
import subprocess
import sys
import time
from collections import Counter

import pytest

from loadtest.report import find_mismatches
from tests.support.paths import ROOT, read_code_blocks
from tests.support.servers import (
    ADMIN_KEY,
    RedisServer,
    ServerProcess,
    build_environment,
    run_shell_script,
    wait_until,
)

SERVING_KEY = "test-serving-key"


@pytest.fixture(scope="module")
def service():
    with (
        RedisServer() as redis,
        ServerProcess("--redis", redis.url, ADBANDIT_SERVING_KEY=SERVING_KEY) as service,
    ):
        service.http.put("/placements/existing", json={"ads": {"a": {}}}).raise_for_status()
        yield service


def start_load_test(service, flags):
    return subprocess.Popen(
        [sys.executable, "-m", "loadtest", service.url, "--processes", "1", *flags.split()],
        cwd=ROOT,
        env=build_environment(ADBANDIT_ADMIN_KEY=ADMIN_KEY, ADBANDIT_SERVING_KEY=SERVING_KEY),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def get_stats(service, placement):
    return service.http.get(f"/placements/{placement}/stats").json()


def wait_for_impressions(service, placement, process):
    def has_impressions():
        assert process.poll() is None, process.stderr.read()
        return get_stats(service, placement).get("impressions")

    wait_until(has_impressions)


def test_processes_send_all_visits_and_delayed_clicks_then_purge_placement(service):
    flags = "--processes 2 --rate 300 --seconds 1 --ctr 0,1,0 --click-delay 0.1"
    process = start_load_test(service, f"{flags} --policy etc:pulls=100 --json")
    report = json.loads(process.communicate()[0])

    assert process.returncode == 0
    counts = [(ad["impressions"], ad["clicks"], ad["regret"]) for ad in report["ads"]]
    assert counts == [(100, 0, 100), (100, 100, 0), (100, 0, 100)]
    assert (report["regret"], report["errors"], report["mismatches"]) == (200, {}, [])
    assert get_stats(service, report["placement"])["code"] == "unknown_placement"


def test_impression_from_another_client_fails_the_run(service):
    process = start_load_test(service, "--rate 100 --seconds 1.5 --ctr 0 --placement shared")
    wait_for_impressions(service, "shared", process)
    service.http.post("/choose", json={"placement": "shared"}).raise_for_status()

    output = process.communicate()[0]
    assert "150 impressions were acknowledged, but the service counts 151" in output
    assert process.returncode == 1


def test_suspended_worker_appears_in_latency_and_timeouts(service):
    # With one connection, a closed-loop generator would record only one slow request.
    flags = "--rate 100 --seconds 2.5 --ctr 0 --connections 1 --timeout 1"
    process = start_load_test(service, f"{flags} --placement suspended --json")
    wait_for_impressions(service, "suspended", process)
    [worker] = service.get_workers()
    try:
        worker.suspend()
        time.sleep(1.5)
    finally:
        worker.resume()
    report = json.loads(process.communicate()[0])

    assert report["latency_ms"]["/choose"]["p99"] > 900
    assert report["errors"]["/choose: timeout"] > 20
    assert report["decisions"] + sum(report["errors"].values()) == 250
    assert (process.returncode, report["mismatches"]) == (3, [])


@pytest.mark.parametrize(
    ("counted", "indeterminate_count", "expected_ads"),
    [
        ({"a": 5, "b": 5}, 0, []),
        ({"a": 6, "b": 6}, 2, []),
        ({"a": 6, "b": 7}, 2, ["a", "b"]),
        ({"a": 4, "b": 6}, 9, ["a"]),
        ({"a": 5}, 0, ["b"]),
    ],
)
def test_indeterminate_requests_allow_excess_counts_but_not_missing_ones(
    counted, indeterminate_count, expected_ads
):
    stats = {"ads": [{"ad_id": ad, "clicks": count} for ad, count in counted.items()]}
    mismatches = find_mismatches("clicks", Counter(a=5, b=5), stats, indeterminate_count)
    assert [line.split(":")[0] for line in mismatches] == expected_ads


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--placement existing", "exists"),
        ("--placement=-", "HTTP 422"),
        ("--ctr 0.1,5%", "--ctr"),
        ("--rate 1000000 --seconds 3600", "50,000,000 visits"),
    ],
)
def test_invalid_argument_prints_error_message_and_sends_no_load(service, flags, cause):
    process = start_load_test(service, flags)
    message = process.communicate()[1]

    assert (process.returncode, message.count("\n")) == (2, 1)
    assert cause in message
    assert get_stats(service, "existing")["impressions"] == 0


def test_documented_locust_command_sends_decisions_and_clicks(service, tmp_path):
    ads = {f"ad-{index}": {} for index in range(10)}
    service.http.put("/placements/ucb", json={"policy": "ucb", "ads": ads}).raise_for_status()
    blocks = read_code_blocks("docs/how-to/load-testing.md", "sh")
    [command] = [block.strip() for block in blocks if "locustfile.py" in block]
    command = command.replace("http://127.0.0.1:8000", service.url).replace("-t 10s", "-t 3s")
    run_shell_script(f"{command} --csv {tmp_path}/run", ROOT, ADBANDIT_SERVING_KEY=SERVING_KEY)

    with (tmp_path / "run_stats.csv").open() as file:
        rows = {row["Name"]: row for row in csv.DictReader(file)}
    stats = get_stats(service, "ucb")
    assert rows["Aggregated"]["Failure Count"] == "0"
    assert stats["impressions"] >= int(rows["/choose"]["Request Count"]) > 0
    assert stats["clicks"] >= int(rows["/feedback"]["Request Count"]) > 0
