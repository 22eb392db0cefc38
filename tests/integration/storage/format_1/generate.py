"""Generates the fixtures in this directory with the last release that wrote format 1 (8c32b06).

    python -m tests.integration.storage.format_1.generate /path/to/that/release/bin/adbandit

Redis 7.0 must be first on PATH, because every supported server can read its files.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import redis

from tests.support.servers import BROWSER_USER_AGENT, ServerProcess, build_environment

OUTPUT_DIRECTORY = Path(__file__).parent
RELEASE_VARIABLES = {"PYTHONPATH": str(OUTPUT_DIRECTORY), "ADBANDIT_ADMIN_KEY": ""}
LIVE_PLACEMENTS = ["news", "learned", "committed", "capped", "expired"]


def generate_traffic(http):
    """Serve and edit the placements of ads.toml, and return decisions for the tests to use."""

    def choose_ad(placement, **fields):
        response = http.post("/choose", json={"placement": placement, **fields})
        return response.raise_for_status().json()

    def send_feedback(decision, reward=1):
        body = {"decision_id": decision["decision_id"], "reward": reward}
        http.post("/feedback", json=body).raise_for_status()

    for index in range(90):
        decision = choose_ad("news", segment=["mobile", "desktop", "other"][index % 3])
        if index % 2 == 0:
            http.get(decision["view_url"]).raise_for_status()
        if index % 5 == 0:
            send_feedback(decision, 0.5 if index % 10 else 1)
    for placement in ("learned", "committed", "deleted"):
        for _ in range(30):
            decision = choose_ad(placement)
            if decision["ad_id"] == "a":
                send_feedback(decision)
    for _ in range(7):
        choose_ad("capped", include=["lifetime"])
    for _ in range(2):
        choose_ad("capped", include=["per-user"], user="returning")
    choose_ad("news", user_agent="Googlebot/2.1")

    decisions = {
        "feedback": choose_ad("news", include=["socks"], segment="mobile"),
        "view": choose_ad("news", include=["hat"]),
        "click": choose_ad("learned", include=["b"]),
        "counted": choose_ad("news", include=["hat"]),
        "deleted_ad": choose_ad("news", include=["scarf"]),
        "expired": choose_ad("expired"),
    }
    send_feedback(decisions["counted"])
    http.get(decisions["counted"]["view_url"]).raise_for_status()
    http.patch("/placements/news/ads/hat", json={"title": "Edited"}).raise_for_status()
    http.delete("/placements/news/ads/scarf").raise_for_status()
    http.delete("/placements/deleted").raise_for_status()
    return {name: decision["decision_id"] for name, decision in decisions.items()}


def generate_fixtures(executable, work_directory):
    data_directory = work_directory / "data"

    def run_release(*arguments):
        command = [executable, *arguments, "--data", data_directory]
        return subprocess.check_output(
            command, env=build_environment(**RELEASE_VARIABLES), text=True
        )

    def export_log(placement):
        run_release("export", placement, "--out", work_directory / "log.csv")
        return (work_directory / "log.csv").read_text()

    arguments = "--data", data_directory, "--ads", OUTPUT_DIRECTORY / "ads.toml"
    with ServerProcess(*arguments, command=[executable], **RELEASE_VARIABLES) as server:
        admin_key = run_release("key").strip()
        server.http.headers["authorization"] = f"Bearer {admin_key}"
        server.http.headers["user-agent"] = BROWSER_USER_AGENT
        expected = {"admin_key": admin_key, "decision_ids": generate_traffic(server.http)}
        run_release("backup", OUTPUT_DIRECTORY / "backup.jsonl.gz")
        expected |= {
            "stats": json.loads(run_release("stats", "--json")),
            "daily_report": json.loads(run_release("report", "--by=day", "--json")),
            "advertiser_report": json.loads(run_release("report", "--per=advertiser", "--json")),
            "exports": {placement: export_log(placement) for placement in LIVE_PLACEMENTS},
        }
        with redis.Redis(unix_socket_path=str(data_directory / "redis.sock")) as client:
            client.save()
    shutil.move(data_directory / "dump.rdb", OUTPUT_DIRECTORY / "dump.rdb")
    (data_directory / "redis.log").unlink()
    with tarfile.open(OUTPUT_DIRECTORY / "embedded.tar.gz", "w:gz") as archive:
        archive.add(data_directory, "data")
    with gzip.open(OUTPUT_DIRECTORY / "expected.json.gz", "wt") as file:
        json.dump(expected, file, indent=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        generate_fixtures(sys.argv[1], Path(directory))
