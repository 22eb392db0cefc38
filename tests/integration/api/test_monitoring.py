"""Metrics, logs and health probes."""

import csv
import json
import random
import re
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.outages import exhaust_redis_memory
from tests.support.paths import ROOT
from tests.support.servers import ADMIN_KEY, RedisServer, ServerProcess, run_cli, wait_until
from tests.support.worker_pool import WorkerPool


def scrape_metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        " ".join([sample.name.removeprefix("adbandit_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metrics")
    with RedisServer() as server, WorkerPool(server.url, metrics_directory=directory) as pool:
        yield pool


def test_stats_reports_metrics_and_export_agree_after_load_on_four_workers(pool, tmp_path):
    placement, rng = pool.create_placement(["a", "b", "c"], holdout=0.2), random.Random(1)
    before = scrape_metrics(pool.http)

    async def choose_and_click(post, _):
        decision = await post("/choose", {"placement": placement})
        if clicked := rng.random() < 0.1:
            for _ in range(2):
                await post("/feedback", {"decision_id": decision["decision_id"]})
        return decision["ad_id"], clicked

    outcomes = pool.run_concurrent_requests(choose_and_click, 5000)

    export = run_cli("export", placement, "--redis", pool.redis_url, "--out", tmp_path / "log.csv")
    assert export.returncode == 0, export.stderr
    logged = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert Counter((row["ad"], float(row["reward"]) > 0) for row in logged) == Counter(outcomes)
    impressions, clicks = (
        Counter(ad for ad, _ in outcomes),
        Counter(ad for ad, click in outcomes if click),
    )
    for metric, expected in (("impressions", impressions), ("clicks", clicks)):
        assert Counter(pool.get_counts(placement, metric)) == expected
        for by in ("hour", "day", "month"):
            rows = pool.http.get(f"/report?placement={placement}&by={by}").json()["rows"]
            assert sum((Counter({row["ad"]: row[metric]}) for row in rows), Counter()) == expected
    for http in pool.clients:
        samples = scrape_metrics(http)
        assert samples[f"impressions_total {placement}"] == 5000
        assert samples[f"clicks_total {placement}"] == clicks.total()
    for http in pool.clients:  # the scrapes above have flushed every worker
        increase = Counter(scrape_metrics(http)) - Counter(before)
        assert increase["request_seconds_count /choose"] == 5000
        assert increase["request_seconds_count /feedback"] == 2 * clicks.total()
        assert increase["group_size_sum"] == 5000 + 2 * clicks.total()
        assert 0 < increase["request_seconds_sum /choose"] < 5000 * 2.5


def test_error_counts_are_shared_and_request_values_add_no_labels(pool):
    before = scrape_metrics(pool.http)
    for index in range(8):
        pool.http.get(f"/choose?placement=nonexistent-{index}")
        pool.http.get(f"/click/nonexistent-{index}")
        pool.http.get(f"/nonexistent-{index}")
    expected = {"unknown_placement": 8, "invalid_decision_id": 8, "not_found": 8}

    def get_new_error_counts():
        increase = Counter(scrape_metrics(pool.clients[0])) - Counter(before)
        return {
            name.split()[1]: count
            for name, count in increase.items()
            if name.startswith("refusals")
        }

    wait_until(lambda: get_new_error_counts() == expected)
    assert "nonexistent" not in pool.http.get("/metrics").text


def test_counters_do_not_decrease_after_delete_or_reset(pool):
    placement = pool.create_placement(["a"])
    pool.send_feedback(pool.choose_ad(placement))
    pool.http.delete(f"/placements/{placement}/ads/a")
    pool.http.post(f"/placements/{placement}/reset")
    pool.choose_ad(placement, user_agent="Googlebot/2.1 (+http://www.google.com/bot.html)")
    samples = scrape_metrics(pool.http)
    assert samples[f"impressions_total {placement}"] == samples[f"clicks_total {placement}"] == 1
    assert samples[f"ignored_total {placement} crawler"] == 1


def test_alerts_and_docs_name_only_existing_metrics(pool):
    pool.choose_ad(pool.create_placement(["a"]))
    exported = set(re.findall(r"adbandit_\w+", pool.http.get("/metrics").text))
    for file in ("examples/alerts.yml", "docs/how-to/monitoring.md"):
        mentioned = set(re.findall(r"adbandit_\w+", (ROOT / file).read_text()))
        assert len(mentioned) >= 7 and mentioned <= exported


def test_reading_requires_a_key_and_the_read_key_cannot_write(tmp_path):
    paths = ["dashboard", "dashboard/session", "dashboard/history?placement=ucb&by=day", "metrics"]
    paths += ["report", "placements", "placements/ucb/stats", "placements/ucb/report"]
    keys = {"ADBANDIT_READ_KEY": "read-key", "ADBANDIT_SERVING_KEY": "serving-key"}
    with ServerProcess("--data", tmp_path, "--demo", **keys) as server:

        def get_status(method, path, key):
            headers = {"authorization": f"Bearer {key}" if key else ""}
            return server.http.request(method, path, headers=headers).status_code

        for path in paths:
            tried_keys = ["", "wrong", "serving-key", "read-key", ADMIN_KEY]
            assert [get_status("GET", path, key) for key in tried_keys] == [
                401,
                401,
                401,
                200,
                200,
            ], path
        assert get_status("POST", "placements/ucb/reset", "read-key") == 401
        page = httpx.get(f"{server.url}/dashboard", headers={"accept": "text/html"})
        assert page.status_code == 401 and "Sign in" in page.text and "spring" not in page.text


def test_outage_appears_in_metrics_and_logs_without_keys_or_users(redis_server, capfd):
    with ServerProcess("--redis", redis_server.url, "--demo", workers=2) as server:
        server.http.get("/choose?user=zoe-1234")
        server.http.get("/choose?user=zoe-1234&colour=red")
        server.http.patch("/placements/ucb/ads/spring-sale", json={"paused": True})
        server.http.patch("/placements/ucb/ads/no-such-ad", json={"paused": True})
        assert scrape_metrics(server.http)["redis_up"] == 1
        redis_server.kill()
        assert server.http.get("/choose?user=zoe-1234").status_code == 503
        wait_until(lambda: scrape_metrics(server.http)["refusals_total store_unavailable"] == 1)
        samples = scrape_metrics(server.http)
        assert samples["redis_up"] == 0 and samples["redis_errors_total"] > 0
    log = capfd.readouterr().err
    lines = [json.loads(line) for line in log.splitlines() if not line.startswith("warning: ")]
    assert [line["path"] for line in lines if "path" in line] == ["/placements/ucb/ads/spring-sale"]
    assert {"invalid_input", "store_unavailable"} <= {line.get("code") for line in lines}
    assert "zoe-1234" not in log and ADMIN_KEY not in log


@contextmanager
def enable_redis_eviction(server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    yield
    server.client.config_set("maxmemory-policy", "noeviction")


def test_unhealthy_redis_fails_readiness_and_appears_in_metrics_and_logs(redis_server, capfd):
    faults = {exhaust_redis_memory: "reached maxmemory", enable_redis_eviction: "allkeys-lru"}
    with WorkerPool(redis_server.url, size=1) as pool:

        def get_health():
            samples = scrape_metrics(pool.http)
            status = pool.http.get("/readyz").status_code
            return status, samples["redis_up"], samples["redis_healthy"]

        for inject_fault, expected_text in faults.items():
            with inject_fault(redis_server):
                assert get_health() == (503, 1, 0)
            assert get_health() == (200, 1, 1)
            log = capfd.readouterr().err
            [line] = [line for line in log.splitlines() if "Redis is unhealthy" in line]
            assert expected_text in json.loads(line)["detail"]


def test_redis_address_appears_in_the_log_and_in_no_response(redis_server, capfd):
    with WorkerPool(redis_server.url, size=1) as pool:
        redis_server.kill()
        for path in ("/readyz", "/choose", "/placements"):
            response = pool.http.get(path)
            assert (response.status_code, response.json()["code"]) == (503, "store_unavailable")
            assert str(redis_server.port) not in response.text
        scrape_metrics(pool.http)  # flushes the error counts to the log
    lines = [line for line in capfd.readouterr().err.splitlines() if "store_unavailable" in line]
    assert any(str(redis_server.port) in json.loads(line)["detail"] for line in lines)


def test_each_serving_path_has_a_duration_histogram(worker_pool):
    text = worker_pool.http.get("/metrics").text
    paths = re.findall(r'adbandit_request_seconds_count\{path="(.*)"', text)
    expected = ["/choose", "/choose/batch", "/click", "/conversion", "/feedback", "/view"]
    assert sorted(paths) == expected
