"""Measures the dashboard's load time, and the CPU that it and a metrics scraper use.

    python -m studies.watching [SECONDS]

The placement has 1,000 ads, each served in every hour of 90 days.
"""

import json
import shutil
import sys
import time

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from adbandit.domain.records import PlacementRecord
from adbandit.storage.keys import PlacementKeys
from adbandit.storage.schema import (
    HOURLY_RETENTION_S,
    CounterColumn,
    RollupColumn,
    build_counter_field,
)
from tests.support.servers import ADMIN_KEY, RedisServer, ServerProcess

PLACEMENT = "large"
AD_COUNT = 1000
DAY_COUNT = 90
HOURLY_IMPRESSIONS = 20
SCRAPE_INTERVAL_S = 15
WINNER_SELECTOR = "#tiles .positive"  # rendered once the stats have loaded


def create_placement_with_history(server, redis):
    """Write counters and rollups straight to Redis, because serving them would take hours."""
    ads = {
        f"ad-{index}": {"title": f"Offer {index}", "advertiser": f"Shop {index % 40}", "value": 1}
        for index in range(AD_COUNT)
    }
    server.http.put(f"/placements/{PLACEMENT}", json={"ads": ads}).raise_for_status()
    keys, rng, now = PlacementKeys(PLACEMENT), np.random.default_rng(1), int(time.time())
    epoch = PlacementRecord.model_validate_json(redis.hget(keys.state, "record")).epoch
    ctr = np.append(0.06, rng.uniform(0.01, 0.03, AD_COUNT - 1))

    def write_rows(key, columns, build_field, hour_count, row_epoch=0):
        impressions, rows = HOURLY_IMPRESSIONS * hour_count, {}
        for ad_number, clicks in enumerate(rng.binomial(impressions, ctr).tolist(), 1):
            values = {"AD": ad_number, "EPOCH": row_epoch, "MEAN": clicks / impressions}
            values |= dict.fromkeys(["IMPRESSIONS", "SERVED"], impressions)
            values |= dict.fromkeys(["CLICKS", "REWARD", "EARNED"], clicks)
            row = [values.get(column.name, 0) for column in columns]
            rows[build_field(ad_number)] = json.dumps(row)
        redis.hset(key, mapping=rows)

    for hour in range(now // 3600 * 3600, now - HOURLY_RETENTION_S, -3600):
        write_rows(
            keys.build_hour_key(hour), RollupColumn, lambda number: f"{epoch}:{number}:0", 1, epoch
        )
        redis.zadd(keys.hours, {hour: hour})
    for day in range(now // 86_400, now // 86_400 - DAY_COUNT, -1):
        write_rows(keys.build_day_key(day), RollupColumn, str, 24)
        redis.zadd(keys.days, {day: day})
    write_rows(
        keys.counts, CounterColumn, lambda number: build_counter_field(number, 0), 24 * DAY_COUNT
    )


def main(duration_s):
    with (
        RedisServer() as redis,
        ServerProcess("--redis", redis.url) as server,
        sync_playwright() as playwright,
    ):
        create_placement_with_history(server, redis.client)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{server.url}/dashboard")
        page.get_by_label("Key", exact=True).fill(ADMIN_KEY)
        processes = [*server.get_workers(), psutil.Process(redis.process.pid)]

        def get_cpu_s():
            cpu_times = [process.cpu_times() for process in processes]
            return sum(times.user + times.system for times in cpu_times)

        actions = {
            "first page load": lambda: page.keyboard.press("Enter"),
            "reload": page.reload,
            "report by day": lambda: server.http.get(
                "/report?by=day&format=csv"
            ).raise_for_status(),
        }
        for description, action in actions.items():
            started_at, initial_cpu_s = time.perf_counter(), get_cpu_s()
            action()
            page.wait_for_selector(WINNER_SELECTOR)
            elapsed_s, cpu_s = time.perf_counter() - started_at, get_cpu_s() - initial_cpu_s
            print(f"{description}: {elapsed_s:.2f} s, {cpu_s:.2f} s of worker and Redis CPU")

        page.get_by_label("Range").select_option("90 days")
        scrape_count, initial_cpu_s = max(duration_s // SCRAPE_INTERVAL_S, 1), get_cpu_s()
        for _ in range(scrape_count):
            server.http.get("/metrics").raise_for_status()
            page.wait_for_timeout(SCRAPE_INTERVAL_S * 1000)
        utilization = (get_cpu_s() - initial_cpu_s) / (scrape_count * SCRAPE_INTERVAL_S)
        print(f"an open dashboard and a scraper: {utilization:.1%} of one core")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
