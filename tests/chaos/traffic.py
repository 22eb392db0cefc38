"""Closed-loop clients that choose ads, click them, and record every response in a `Ledger`."""

import asyncio
import itertools
import math
import threading
import time
from contextlib import contextmanager

from loadtest.client import TIMEOUT, LoadClient
from tests.chaos.campaigns import CAMPAIGN_ADS, CAMPAIGN_PLACEMENTS
from tests.chaos.placements import CAPPED_ADS, PLACEMENTS, TRACED_ADS

CLIENT_COUNT = 24
CLICK_PROBABILITY = 0.3
CONVERSION_PROBABILITY = 0.3
REQUESTS_PER_USER = 8
TIMEOUT_S = 30


class TrafficGenerator:
    def __init__(self, url, ledger, rng):
        self._url, self._ledger, self._rng = url, ledger, rng
        self._visit_indices = itertools.count()
        self._remaining_capped_ads = list(CAPPED_ADS)
        self._clicked_ids = []

    @contextmanager
    def run_in_background(self):
        """Send traffic during the block. On exit, wait until every click is acknowledged."""
        self._previously_clicked_ids, self._clicked_ids = self._clicked_ids, []
        self._stop_time = math.inf
        thread = threading.Thread(target=asyncio.run, args=[self._run_clients()])
        thread.start()
        try:
            yield
        finally:
            self._stop_time = time.monotonic()
            thread.join()

    async def _run_clients(self):
        async with LoadClient(self._url, 2 * CLIENT_COUNT, TIMEOUT_S) as self._client:
            await asyncio.gather(*(self._run_client() for _ in range(CLIENT_COUNT)))

    async def _run_client(self):
        while time.monotonic() < self._stop_time:
            try:
                await self._run_visit()
            except Exception as error:  # raised in a thread, it would not fail the test
                self._ledger.violations.append(f"a visit raised {error!r}")
            await asyncio.sleep(self._rng.uniform(0, 0.04))

    def _build_request(self):
        index, placement_index = divmod(next(self._visit_indices), len(PLACEMENTS))
        placement = list(PLACEMENTS)[placement_index]
        request = {"placement": placement}
        match placement:
            case "frequency":
                request["user"] = f"user{index // REQUESTS_PER_USER}"
            case "traced":
                request["include"] = [TRACED_ADS[index % len(TRACED_ADS)]]
            case "contextual":
                request["context"] = {"topic": f"topic{index % 7}"}
            case "capped":
                request["include"] = self._remaining_capped_ads[:2]
            case _ if placement in CAMPAIGN_PLACEMENTS:
                request["include"] = [CAMPAIGN_ADS[index % len(CAMPAIGN_ADS)]]
        return request

    async def _run_visit(self):
        ledger, request = self._ledger, self._build_request()
        placement = request["placement"]
        decision = await self._post("/choose", request)
        if decision is None:
            included_ads = request.get("include", [])
            ad_id = included_ads[0] if len(included_ads) == 1 else None
            ledger.record_indeterminate_request(placement, ad_id)
            return
        ledger.responses_by_placement[placement] += 1
        if not decision["decision_id"]:
            if placement == "capped" and request["include"] == self._remaining_capped_ads[:2]:
                del self._remaining_capped_ads[:2]
            return
        ledger.record_decision(placement, request.get("user"), decision)
        if self._rng.random() < CLICK_PROBABILITY:
            await self._send_concurrent_clicks(placement, decision)
            if self._rng.random() < CONVERSION_PROBABILITY:
                await self._send_conversion(placement, decision)
        elif self._previously_clicked_ids:
            status, _ = await self._send_click(self._previously_clicked_ids.pop())
            ledger.check_invariant(
                status == "duplicate", f"a click from before the previous fault returned {status}"
            )

    async def _send_concurrent_clicks(self, placement, decision):
        decision_id = decision["decision_id"]
        results = await asyncio.gather(self._send_click(decision_id), self._send_click(decision_id))
        statuses = sorted(status for status, _ in results)
        # After a retry both can be duplicates, because the failed attempt may have been recorded.
        was_retried = any(was_retried for _, was_retried in results)
        self._ledger.check_invariant(
            statuses == ["duplicate", "recorded"]
            or (was_retried and statuses == ["duplicate"] * 2),
            f"{placement}: two clicks on one decision returned {statuses}",
        )
        self._ledger.record_click(placement, decision["ad_id"])
        self._clicked_ids.append(decision_id)

    async def _send_conversion(self, placement, decision):
        body = {"click_id": decision["decision_id"]}
        status, _ = await self._post_with_retries("/conversion", body)
        # The Redis client itself repeats a script whose reply was lost, hence "duplicate".
        self._ledger.check_invariant(
            status in ("recorded", "duplicate"), f"{placement}: a conversion returned {status}"
        )
        self._ledger.record_conversion(placement, decision["ad_id"])

    async def _send_click(self, decision_id):
        return await self._post_with_retries("/feedback", {"decision_id": decision_id})

    async def _post_with_retries(self, path, body):
        """Retry until there is a response. Return its status, and whether there was a retry."""
        was_retried = False
        while time.monotonic() < self._stop_time + TIMEOUT_S:
            if response := await self._post(path, body):
                return response["status"], was_retried
            was_retried = True
            await asyncio.sleep(0.1)
        return "no response", was_retried

    async def _post(self, path, body):
        """Return the response's JSON, or None after a connection error or a 503."""
        ledger, result = self._ledger, await self._client.post(path, body)
        if result.status == 200:
            return result.parse_json()
        assert result.error != TIMEOUT, f"{path} did not respond within {TIMEOUT_S} s"
        if result.error:
            ledger.totals["connection errors"] += 1
        else:
            assert result.status == 503 and result.has_retry_after, f"{path} returned {result}"
            ledger.totals["503"] += 1
            ledger.max_503_latency_s = max(ledger.max_503_latency_s, result.latency_s)
        return None
