"""Data stored by the last format 1 release opens whole. format_1/generate.py made the fixtures."""

import csv
import gzip
import json
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from adbandit.cli.storage import run_store_operation
from adbandit.storage.backup.file_format import validate_backup
from adbandit.storage.store_metadata import read_store_metadata
from tests.support.servers import BROWSER_USER_AGENT, RedisServer, ServerProcess, run_cli

FIXTURES = Path(__file__).with_name("format_1")
EXPECTED = json.loads(gzip.decompress((FIXTURES / "expected.json.gz").read_bytes()))
DECISION_IDS = EXPECTED["decision_ids"]
COUNT_FIELDS = ("ad_id", "impressions", "views", "clicks", "reward", "mean")


class Store:
    """A copy of the fixture store, in the form `source`."""

    def __init__(self, source, directory, stack):
        self.url = None
        self.data_directory = directory / "data"
        self.flags = ["--data", self.data_directory]
        if source == "redis":
            server = stack.enter_context(RedisServer())
            server.kill()
            shutil.copy(FIXTURES / "dump.rdb", server.directory)
            server.start()
            self.url, self.flags = server.url, ["--redis", server.url]
        elif source == "embedded":
            with tarfile.open(FIXTURES / "embedded.tar.gz") as archive:
                archive.extractall(directory)
        else:
            self.run_command("restore", FIXTURES / "backup.jsonl.gz")

    def run_command(self, *arguments):
        result = run_cli(*arguments, *self.flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read_format(self):
        return run_store_operation(self.url, self.data_directory, read_store_metadata).format

    def start_server(self, *arguments):
        server = ServerProcess(*self.flags, *arguments, ADBANDIT_ADMIN_KEY="")
        server.http.headers["authorization"] = f"Bearer {EXPECTED['admin_key']}"
        server.http.headers["user-agent"] = BROWSER_USER_AGENT
        return server


@pytest.fixture(params=["redis", "embedded", "backup"])
def store(request, tmp_path):
    with ExitStack() as stack:
        yield Store(request.param, tmp_path, stack)


only_redis = pytest.mark.parametrize("store", ["redis"], indirect=True)


def assert_contains(actual, expected, path="$"):
    """Assert equality, except that `actual` may have additional object keys at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected), (
            path
        )


def select_stored_stats(stats):
    """Omit the estimates that are recomputed with the current model: lift, and those of `auto`."""
    stats = {key: value for key, value in stats.items() if key != "lift"}
    if stats["policy"]["name"] == "auto":
        stats["ads"] = [{field: ad[field] for field in COUNT_FIELDS} for ad in stats["ads"]]
        del stats["winner"]  # it depends on the age of the hourly totals
    return stats


def test_read_only_commands_agree_with_the_release_and_keep_the_format(store, tmp_path):
    assert store.run_command("key").strip() == EXPECTED["admin_key"]
    assert_contains(
        json.loads(store.run_command("stats", "--json"))["placements"],
        list(map(select_stored_stats, EXPECTED["stats"]["placements"])),
    )
    for flag, name in (("--by=day", "daily_report"), ("--per=advertiser", "advertiser_report")):
        assert_contains(json.loads(store.run_command("report", flag, "--json")), EXPECTED[name])
    for placement in ("news", "committed") if store.url is None else EXPECTED["exports"]:
        store.run_command("export", placement, "--out", tmp_path / "log.csv")
        expected_rows = list(csv.DictReader(EXPECTED["exports"][placement].splitlines()))
        for row in expected_rows:
            if float(row["reward"]) or placement == "expired":
                row["final"] = "true"  # the release reported a rewarded decision as open
        rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
        assert_contains(rows, expected_rows)
    store.run_command("apply", FIXTURES / "ads.toml", "--dry-run")
    store.run_command("backup", tmp_path / "copy")
    assert (store.read_format(), validate_backup(tmp_path / "copy").adbandit_backup) == (1, 1)


def test_decision_ids_and_caps_continue_to_count(store, tmp_path):
    with store.start_server() as server:
        http = server.http

        def send_feedback(name):
            return http.post("/feedback", json={"decision_id": DECISION_IDS[name]})

        def read_totals():
            total = http.get("/report").raise_for_status().json()["total"]
            return total["views"], total["clicks"], total["earned"]

        def choose_capped_ad(ad_id, user):
            body = {"placement": "capped", "include": [ad_id], "user": user}
            return http.post("/choose", json=body).raise_for_status().json()["ad_id"]

        views, clicks, earned = read_totals()
        for expected_status in ("recorded", "duplicate"):
            assert send_feedback("feedback").json() == {"status": expected_status}
            assert http.get(f"/view/{DECISION_IDS['view']}").json() == {"status": expected_status}
        assert read_totals() == (views + 1, clicks + 1, pytest.approx(earned + 2))
        assert send_feedback("counted").json() == {"status": "duplicate"}
        assert http.get(f"/view/{DECISION_IDS['counted']}").json() == {"status": "duplicate"}
        assert send_feedback("expired").status_code == 410
        for name, ad_id in (("click", "b"), ("deleted_ad", "scarf"), ("expired", "a")):
            location = http.get(f"/click/{DECISION_IDS[name]}").headers["location"]
            assert location == f"https://shop.example/{ad_id}"
        assert send_feedback("click").json() == {"status": "duplicate"}

        assert [choose_capped_ad("lifetime", "new") for _ in range(4)] == [*["lifetime"] * 3, None]
        assert choose_capped_ad("per-user", "returning") is None
        assert choose_capped_ad("per-user", "new") == "per-user"
        assert http.get("/choose?placement=committed").json()["ad_id"] == "a"
        for placement in ("learned", "news"):
            assert http.get(f"/choose?placement={placement}").json()["ad_id"]

    assert store.read_format() == 2
    store.run_command("export", "news", "--out", tmp_path / "log.csv")  # old and new entries
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    old_rows = list(csv.DictReader(EXPECTED["exports"]["news"].splitlines()))
    assert len(rows) == len(old_rows) + 1
    assert sum(float(row["reward"]) for row in rows) == 1 + sum(
        float(row["reward"]) for row in old_rows
    )


@only_redis
def test_first_restart_after_the_upgrade_keeps_api_edits_and_the_log(store):
    log_stats = json.loads(store.run_command("stats", "news", "--json"))["log"]
    with store.start_server("--ads", FIXTURES / "ads.toml", "--log-mb", 0.001) as server:
        assert "0 changes applied" in server.startup_output
        ads = server.http.get("/placements/news").json()["ads"]
        assert (list(ads), ads["hat"]["title"]) == (["hat", "socks", "gloves"], "Edited")
        assert server.http.get("/placements/deleted").status_code == 404
        assert server.http.get("/placements/news/stats").json()["log"] == log_stats


@only_redis
def test_edit_marks_the_store_as_format_2(store):
    store.run_command("apply", FIXTURES / "ads.toml")
    assert store.read_format() == 2
