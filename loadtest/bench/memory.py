"""The sections that measure memory in Redis and in a worker."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from redis import Redis

from adbandit.storage.keys import PlacementKeys
from loadtest.bench.harness import BenchmarkHarness
from loadtest.bench.measurement import CaseGroup, Measurement
from loadtest.bench.server import build_ads, build_choose_workload, build_varying_workload
from loadtest.bench.serving import SERVICE, build_baseline_group, create_choose_probe

ALL_RULES = {
    "starts_at": "2020-01-01T00:00:00Z",
    "ends_at": "2100-01-01T00:00:00Z",
    "max_impressions": 10**9,
    "daily_impressions": 10**9,
    "frequency_cap": {"impressions": 3, "per_s": 86_400},
}
SEGMENTS = ["mobile", "desktop", "tablet", "tv"]


def build_memory_cases(harness: BenchmarkHarness) -> Iterator[CaseGroup]:
    """Bytes in Redis per decision without a click"""
    service, redis = harness.start_service(), harness.redis.client

    def measure_memory(connections: int, request_count: int) -> Measurement:
        placement = service.create_placement()
        keys = PlacementKeys(placement)
        workload = replace(build_choose_workload(placement), connections=connections)
        service.run_workload(workload)  # excludes the placement's fixed cost
        initial_log_bytes, initial_bytes = _get_log_bytes(redis, keys), _sum_key_bytes(redis, keys)
        decision_count = service.send_all_values(replace(workload, values=range(request_count)))
        log_bytes = _get_log_bytes(redis, keys) - initial_log_bytes
        other_bytes = _sum_key_bytes(redis, keys) - initial_bytes - log_bytes
        return Measurement(
            {
                "decisions": decision_count,
                "log bytes": log_bytes / decision_count,
                "other bytes": other_bytes / decision_count,
                "worker MB": service.get_worker_memory_mb(),
            }
        )

    probes = {
        "under load": partial(measure_memory, 64, 100_000),
        "one request per batch": partial(measure_memory, 1, 5000),
    }
    yield CaseGroup(probes, time_budget_s=0)


def build_rule_cases(harness: BenchmarkHarness) -> Iterator[CaseGroup]:
    """/choose with flight dates, caps, a frequency cap and segments"""
    service, redis, settings = harness.start_service(), harness.redis.client, harness.settings
    placement = service.create_placement(ads=build_ads(10, **ALL_RULES), segments=SEGMENTS)
    keys = PlacementKeys(placement)
    workload = build_varying_workload(
        placement,
        [
            {"user": f"u{index}", "segment": SEGMENTS[index % len(SEGMENTS)]}
            for index in range(settings.user_count)
        ],
    )

    def get_bytes_without_log() -> int:
        """Use the server's total, which includes its tables of keys and expiry times."""
        return redis.info("memory")["used_memory"] - _get_log_bytes(redis, keys)

    initial_bytes = get_bytes_without_log()
    user_count = service.send_all_values(workload)
    bytes_per_user = round((get_bytes_without_log() - initial_bytes) / user_count)

    def measure_returning_users() -> Measurement:
        sample_size = min(settings.user_count, 50_000 * settings.duration_s)
        bodies = random.sample(workload.values, sample_size)
        columns, speed = service.measure_workload(
            replace(workload, values=bodies, use_values_once=True)
        )
        return Measurement(columns | {"bytes per user": bytes_per_user}, speed)

    probes = {
        SERVICE: create_choose_probe(service),
        f"all rules, {settings.user_count:,} users": measure_returning_users,
    }
    yield build_baseline_group(harness, probes, SERVICE)


def _get_log_bytes(redis: Redis, keys: PlacementKeys) -> int:
    return redis.memory_usage(keys.log, samples=0) or 0


def _sum_key_bytes(redis: Redis, keys: PlacementKeys) -> int:
    return sum(redis.memory_usage(key, samples=0) for key in redis.scan_iter(f"{keys.prefix}*"))
