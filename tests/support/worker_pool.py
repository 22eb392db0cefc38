"""Worker processes that share a Redis and a test clock. Each listens on its own port."""

import asyncio
import itertools
import math
import multiprocessing
import os
import socket
import time

import aiohttp
import httpx
import uvicorn

from adbandit.api.app import create_app
from adbandit.api.config import ApiKeys, Config
from adbandit.api.server.runner import UVICORN_SETTINGS, WORKER_ENVIRONMENT
from adbandit.cli.storage import run_store_operation
from adbandit.storage.credentials import get_or_create_credentials
from tests.support.servers import ADMIN_HEADERS, ADMIN_KEY

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")
_placement_numbers = itertools.count()


def _run_worker(config, listener, fixed_time):
    app = create_app(config, clock=lambda: fixed_time.value or time.time())
    uvicorn.Server(uvicorn.Config(app, **UVICORN_SETTINGS)).run([listener])


class WorkerPool:
    """`size` workers on `redis_url`. Keyword arguments are fields of `Config`."""

    def __init__(self, redis_url, size=4, **config_fields):
        self.redis_url = redis_url
        self._fixed_time = _SPAWN_CONTEXT.RawValue("d", 0)
        config_fields = {
            "keys": ApiKeys(admin_key=ADMIN_KEY),
            "max_clock_skew_s": math.inf,
        } | config_fields
        credentials, _ = run_store_operation(redis_url, None, get_or_create_credentials)
        config = Config(redis_url, credentials, **config_fields)
        os.environ.update(WORKER_ENVIRONMENT)
        self.urls, self.processes = [], []
        for _ in range(size):
            with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
                self.urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
                process = _SPAWN_CONTEXT.Process(
                    target=_run_worker, args=(config, listener, self._fixed_time)
                )
                process.start()
                self.processes.append(process)
        self.clients = [
            httpx.Client(base_url=url, headers=ADMIN_HEADERS, timeout=60) for url in self.urls
        ]
        self._client_cycle = itertools.cycle(self.clients)
        for client in self.clients:
            client.get("/healthz").raise_for_status()

    @property
    def http(self):
        """A client with the admin key. Each access returns the next worker's, round-robin."""
        return next(self._client_cycle)

    def set_clock(self, unix_time):
        """Freeze every worker's clock at `unix_time`, or unfreeze it with 0. Redis's runs on."""
        self._fixed_time.value = unix_time

    def create_placement(self, ads, **settings):
        """Create a placement and return its name. `ads` lists ids, or maps ids to fields."""
        name = f"p{next(_placement_numbers)}"
        ads = ads if isinstance(ads, dict) else {ad: {} for ad in ads}
        response = self.http.put(f"/placements/{name}", json={"ads": ads, **settings})
        assert response.status_code == 200, response.text
        return name

    def choose_ad(self, placement, **fields):
        response = self.http.post("/choose", json={"placement": placement, **fields})
        assert response.status_code == 200, response.text
        return response.json()

    def send_feedback(self, decision, reward=1):
        body = {"decision_id": decision["decision_id"], "reward": reward}
        return self.http.post("/feedback", json=body)

    def get_stats(self, placement):
        return self.http.get(f"/placements/{placement}/stats").raise_for_status().json()

    def get_counts(self, placement, metric="impressions"):
        return {ad["ad_id"]: ad[metric] for ad in self.get_stats(placement)["ads"]}

    def run_concurrent_requests(self, send_requests, times, concurrency=128):
        """Run `await send_requests(post, index)` for each index, and return the results in order.

        `await post(path, body)` calls the next worker, asserts status 200 and returns the JSON.
        """
        urls = itertools.cycle(self.urls)
        indices = iter(range(times))
        results = [None] * times

        async def run_clients():
            async def post(path, body):
                async with session.post(next(urls) + path, json=body) as response:
                    assert response.status == 200, await response.text()
                    return await response.json()

            async def run_client():
                for index in indices:
                    results[index] = await send_requests(post, index)

            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                await asyncio.gather(*(run_client() for _ in range(concurrency)))

        asyncio.run(run_clients())
        return results

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for client, process in zip(self.clients, self.processes, strict=True):
            client.close()
            process.kill()
            process.join()
