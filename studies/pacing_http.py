"""Measures how closely two-minute flights follow their schedule over HTTP, on loopback.

python -m studies.pacing_http [REQUESTS_PER_S] [WORKER_COUNT]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import numpy as np

from tests.support.servers import ADMIN_HEADERS, RedisServer, ServerProcess

FLIGHT_S, START_DELAY_S = 120, 8
CLIENT_COUNT = 8  # each has its own connection, which spreads the requests over the workers
PLACEMENTS = ["top", "sidebar", "footer"]
COUNTRIES = ["US", "DE", "FR", "JP"]
CREATIVE = {"url": "https://advertiser.example/"}
# Each campaign's goal in impressions, and its settings.
CAMPAIGNS = {
    "broad": (2000, {"impressions": 2000}),
    "targeted": (600, {"impressions": 600, "targeting": {"country": ["US"]}}),
    "budget": (400, {"budget": 2, "cpm": 5}),
}


def create_campaigns(server: ServerProcess) -> float:
    """Return the time at which the flights start."""
    for placement in PLACEMENTS:
        body = {"ads": {"house": CREATIVE}}
        server.http.put(f"/placements/{placement}", json=body).raise_for_status()
    starts_at = round(time.time()) + START_DELAY_S
    common_fields = {
        "advertiser": "Acme",
        "placements": PLACEMENTS,
        "starts_at": datetime.fromtimestamp(starts_at, UTC).isoformat(),
        "ends_at": datetime.fromtimestamp(starts_at + FLIGHT_S, UTC).isoformat(),
        "ads": {"banner": CREATIVE},
    }
    for name, (_, fields) in CAMPAIGNS.items():
        server.http.put(f"/campaigns/{name}", json=common_fields | fields).raise_for_status()
    return starts_at


def send_requests(url: str, starts_at: float, rate: float) -> list[tuple[float, str | None]]:
    """Send Poisson traffic, and return each response's time in the flight and its campaign."""
    rng, decisions = np.random.default_rng(), []
    with httpx.Client(base_url=url, headers=ADMIN_HEADERS, timeout=30) as client:
        send_time = starts_at - 2
        while time.time() < starts_at + FLIGHT_S:
            send_time += rng.exponential(1 / rate)
            time.sleep(max(send_time - time.time(), 0))
            context = {"country": str(rng.choice(COUNTRIES))}
            body = {"placement": str(rng.choice(PLACEMENTS)), "context": context}
            decision = client.post("/choose", json=body).raise_for_status().json()
            decisions.append((time.time() - starts_at, decision["campaign"]))
    return decisions


def main(rate: str = "50", worker_count: str = "4") -> None:
    with (
        RedisServer() as redis,
        ServerProcess("--redis", redis.url, workers=int(worker_count)) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as executor,
    ):
        arguments = server.url, create_campaigns(server), float(rate) / CLIENT_COUNT
        futures = [executor.submit(send_requests, *arguments) for _ in range(CLIENT_COUNT)]
        decisions = [decision for future in futures for decision in future.result()]
    print(f"{len(decisions):,} requests")
    checkpoints = np.linspace(0, FLIGHT_S, 100 * FLIGHT_S + 1)
    for name, (goal, _) in CAMPAIGNS.items():
        times = sorted(offset_s for offset_s, campaign in decisions if campaign == name)
        errors = np.searchsorted(times, checkpoints) / goal - checkpoints / FLIGHT_S
        print(f"| {name} | {goal:,} | {len(times):,} | {errors.min():+.1%} | {errors.max():+.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
