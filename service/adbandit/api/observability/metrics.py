"""The metrics of a worker, and their sum over the workers of one machine.

A request only appends a number to an array: prometheus_client's multiprocess mode would add about
10% to the cost of /choose. Once a second, each worker aggregates its arrays into buckets and
writes its values to its own file, so any worker can sum all of them, even while Redis is down.
"""

import asyncio
import logging
import uuid
from array import array
from collections import Counter, defaultdict
from collections.abc import MutableSequence
from pathlib import Path

import numpy as np
import orjson

from adbandit.errors import AdbanditError, PolicyError, UnavailableError
from adbandit.storage.redis.client import RedisClient

DURATION_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
FLUSH_INTERVAL_S = 1.0

type Observations = MutableSequence[float]  # an array, which numpy converts faster than a list
# Keyed by "metric label". A histogram's keys end with a bucket index or "sum".
type MetricValues = Counter[str]

logger = logging.getLogger("adbandit")


class WorkerMetrics:
    def __init__(self, client: RedisClient, shared_directory: Path | None) -> None:
        # Since the last flush:
        self.request_durations: dict[str, Observations] = defaultdict(lambda: array("d"))  # by path
        self.batch_sizes: Observations = array("d")
        self.error_counts = Counter[str]()  # by code
        self._error_details: dict[str, str] = {}  # the latest message of each server-side code

        self._client = client
        self._values: MetricValues = Counter()
        self._written_json = b""
        # The file outlives its worker, so that the summed counters never decrease.
        self._path = shared_directory and shared_directory / f"{uuid.uuid4().hex}.json"

    def record_error(self, error: AdbanditError) -> None:
        self.error_counts[error.code] += 1
        if isinstance(error, UnavailableError | PolicyError):  # other messages may quote the input
            self._error_details[error.code] = str(error)

    async def run_flush_loop(self) -> None:
        try:
            while True:
                await asyncio.sleep(FLUSH_INTERVAL_S)
                self._flush_values()
        finally:
            self._log_errors()

    def sum_all_workers(self) -> MetricValues:
        self._flush_values()
        totals = self._values.copy()
        if self._path:
            for path in set(self._path.parent.glob("*.json")) - {self._path}:
                totals.update(orjson.loads(path.read_bytes()))
        return totals

    def _flush_values(self) -> None:
        for path, durations in self.request_durations.items():
            self._aggregate_histogram(f"duration {path}", durations, DURATION_BUCKETS_S)
        self._aggregate_histogram("batch_size all", self.batch_sizes, BATCH_SIZE_BUCKETS)
        self._values.update({f"errors {code}": count for code, count in self.error_counts.items()})
        self._values["redis_errors"] = self._client.error_count
        self._log_errors()
        self.error_counts.clear()
        self._error_details.clear()
        if self._path:
            self._write_values(self._path)

    def _aggregate_histogram(
        self, key: str, observations: Observations, buckets: tuple[float, ...]
    ) -> None:
        if observations:
            values = np.array(observations)
            del observations[:]
            counts = np.bincount(np.searchsorted(buckets, values)).tolist()
            self._values.update({f"{key} {index}": count for index, count in enumerate(counts)})
            self._values[f"{key} sum"] += values.sum().item()

    def _log_errors(self) -> None:
        """One line per code and flush, so that an outage cannot flood the log."""
        for code, count in self.error_counts.items():
            log_fields = {"code": code, "count": count}
            if code in self._error_details:
                log_fields["detail"] = self._error_details[code]
            logger.warning("requests refused", extra={"log_fields": log_fields})

    def _write_values(self, path: Path) -> None:
        if (values_json := orjson.dumps(self._values)) == self._written_json:
            return
        self._written_json = values_json
        try:
            path.parent.mkdir(0o700, exist_ok=True)  # the system deletes old temporary directories
            temporary_path = path.with_suffix(".new")
            temporary_path.write_bytes(values_json)
            temporary_path.replace(path)
        except OSError as error:
            logger.error("cannot write this worker's metrics: %s", error)
