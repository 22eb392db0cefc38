"""An open-loop load generator: visits start on a fixed schedule, and clicks follow with a delay."""

import asyncio
import multiprocessing
import random
from array import array
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.synchronize import Barrier
from time import perf_counter
from typing import Any

import orjson
import uvloop

from loadtest.client import TIMEOUT, LoadClient, iterate_schedule, sleep_until

MAX_MEAN_DELAY_MULTIPLE = 5  # truncates the click delay, so that a run ends


@dataclass(frozen=True)
class LoadTestConfig:
    url: str
    placement: str
    ctr_by_ad: dict[str, float]
    rate: float
    visit_count: int
    mean_click_delay_s: float
    timeout_s: float
    process_count: int
    max_connections: int
    seed: int
    serving_key: str


@dataclass
class ClientStatistics:
    """What one process observed. `impressions` and `clicks` count acknowledgements per ad."""

    impressions: Counter[str] = field(default_factory=Counter)
    clicks: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    indeterminate_counts: Counter[str] = field(default_factory=Counter)  # per path
    latencies_s: dict[str, array[float]] = field(
        default_factory=lambda: {"/choose": array("f"), "/feedback": array("f")}
    )
    max_schedule_lag_s: float = 0.0
    last_decision_offset_s: float = 0.0  # from the start of the run


def run_load_test(config: LoadTestConfig) -> list[ClientStatistics]:
    """Distribute the visits round-robin over the processes, and return each one's statistics."""
    context = multiprocessing.get_context("spawn")
    start_barrier = context.Barrier(config.process_count)
    with ProcessPoolExecutor(
        config.process_count, context, _wait_for_start, (start_barrier,)
    ) as pool:
        return list(pool.map(partial(_run_process, config), range(config.process_count)))


def _wait_for_start(start_barrier: Barrier) -> None:
    start_barrier.wait()


def _run_process(config: LoadTestConfig, process_index: int) -> ClientStatistics:
    return uvloop.run(LoadGenerator(config, process_index).generate_load())


class LoadGenerator:
    def __init__(self, config: LoadTestConfig, process_index: int) -> None:
        self._config = config
        self._visit_indices = range(process_index, config.visit_count, config.process_count)
        self._statistics = ClientStatistics()
        self._rng = random.Random(f"{config.seed}/{process_index}")
        self._client = LoadClient(
            config.url,
            config.max_connections // config.process_count,
            config.timeout_s,
            api_key=config.serving_key,
        )
        self._started_at = perf_counter()

    async def generate_load(self) -> ClientStatistics:
        async with self._client, asyncio.TaskGroup() as visits:
            async for scheduled_at in iterate_schedule(self._config.rate, self._visit_indices):
                visits.create_task(self._run_visit(scheduled_at))
        return self._statistics

    async def _run_visit(self, scheduled_at: float) -> None:
        config, statistics = self._config, self._statistics
        decision = await self._post("/choose", {"placement": config.placement}, scheduled_at)
        if decision is None:
            return
        ad_id = decision.get("ad_id")
        if ad_id not in config.ctr_by_ad:
            statistics.errors[f"/choose: {decision.get('reason', 'unknown ad')}"] += 1
            return
        statistics.impressions[ad_id] += 1
        statistics.last_decision_offset_s = perf_counter() - self._started_at
        if self._rng.random() < config.ctr_by_ad[ad_id]:
            await self._send_delayed_click(ad_id, decision["decision_id"])

    async def _send_delayed_click(self, ad_id: str, decision_id: str) -> None:
        delay_multiple = min(self._rng.expovariate(1), MAX_MEAN_DELAY_MULTIPLE)
        scheduled_at = perf_counter() + delay_multiple * self._config.mean_click_delay_s
        await sleep_until(scheduled_at)
        match await self._post("/feedback", {"decision_id": decision_id}, scheduled_at):
            case {"status": "recorded"}:
                self._statistics.clicks[ad_id] += 1
            case {**response}:
                self._statistics.errors[f"/feedback: {response.get('status')}"] += 1

    async def _post(self, path: str, body: object, scheduled_at: float) -> dict[str, Any] | None:
        """Return the JSON of a 200 response. Otherwise record the error and return None."""
        statistics = self._statistics
        lag_s = perf_counter() - scheduled_at
        statistics.max_schedule_lag_s = max(statistics.max_schedule_lag_s, lag_s)
        result = await self._client.post(path, body, scheduled_at)
        # Omitting timeouts, the slowest requests, would bias the percentiles downward.
        if result.status == 200 or result.error == TIMEOUT:
            statistics.latencies_s[path].append(result.latency_s)
        error = result.error or f"HTTP {result.status}"
        if result.status == 200:
            try:
                return result.parse_json()
            except orjson.JSONDecodeError:
                error = "invalid JSON"
        statistics.errors[f"{path}: {error}"] += 1
        statistics.indeterminate_counts[path] += result.is_indeterminate or result.status == 200
        return None
