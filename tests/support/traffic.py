"""Exact amounts of traffic, and timestamps for `WorkerPool.set_clock`."""

import time
from datetime import UTC, datetime, timedelta

# Redis checks reward windows against its own clock, so tests only set clocks to the future.
NEXT_YEAR = datetime.now(UTC).year + 1


def parse_timestamp(text):
    """Return the Unix time of a date and time in `NEXT_YEAR`, such as "03-01T09:00-03:00"."""
    return datetime.fromisoformat(f"{NEXT_YEAR}-{text}").timestamp()


def get_future_hour(hours):
    return time.time() + timedelta(hours=hours).total_seconds()


def generate_impressions(worker_pool, placement, ad, impressions, clicks=0, **fields):
    """Serve `ad` `impressions` times, and send feedback for the first `clicks` decisions."""

    async def send_requests(post, index):
        decision = await post("/choose", {"placement": placement, "include": [ad], **fields})
        if index < clicks:
            await post("/feedback", {"decision_id": decision["decision_id"]})

    worker_pool.run_concurrent_requests(send_requests, impressions, concurrency=32)
