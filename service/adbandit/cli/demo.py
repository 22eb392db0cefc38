"""`serve --demo`: sample placements and campaigns, and simulated visitors."""

import asyncio
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from adbandit.api.config import Config
from adbandit.catalog.ads_file import AdsFile, read_ads_file
from adbandit.domain.requests import ChooseRequest, ConversionRequest
from adbandit.errors import AdbanditError
from adbandit.serving.engine import Engine
from adbandit.serving.maintenance import run_log_retention_loop
from adbandit.storage.campaigns import CAMPAIGN_TAG_PREFIX
from adbandit.storage.log_budget import BYTES_PER_MB
from adbandit.storage.redis.client import RedisClient

TRAFFIC_PLACEMENT = "simulated-traffic"
CAMPAIGN_PLACEMENT = "simulated-campaigns"
INSTRUCTIONS = """A sample page: {url}/demo

Choose an ad, then click it:

  ID=$(curl -s '{url}/choose?placement=ucb' | cut -d'"' -f4)
  curl -s {url}/feedback -d "{{\\"decision_id\\": \\"$ID\\"}}"
"""
BATCH_INTERVAL_S = 0.1
VISITS_PER_BATCH = {TRAFFIC_PLACEMENT: 12, CAMPAIGN_PLACEMENT: 4}
FLIGHT_DAY_OFFSETS = {  # from today
    "shop-spring": {"ends_at": 2},
    "travel-mobile": {"starts_at": -1, "ends_at": 2},
}
TOPICS, DEVICES = ["news", "fashion", "travel"], ["mobile", "desktop"]
DEFAULT_CTR = 0.03  # for an ad without `data.simulated_ctr`
CONVERSION_RATE = 0.08  # per click


def read_sample_placements(with_traffic: bool) -> AdsFile:
    samples = read_ads_file(Path(__file__).with_suffix(".toml"))
    campaigns = [name for name in samples if name.startswith(CAMPAIGN_TAG_PREFIX)]
    if not with_traffic:
        excluded_names = {*VISITS_PER_BATCH, *campaigns}
        return {name: patch for name, patch in samples.items() if name not in excluded_names}
    today = datetime.now(UTC).date()
    for campaign_id, day_offsets in FLIGHT_DAY_OFFSETS.items():
        name = CAMPAIGN_TAG_PREFIX + campaign_id
        flight = {field: str(today + timedelta(days)) for field, days in day_offsets.items()}
        samples[name] = {**samples[name], **flight}
    return samples


async def generate_traffic(config: Config) -> None:
    """Send visits to the simulated placements forever, through an engine in this process."""
    log_budget_bytes = int(config.log_mb * BYTES_PER_MB)
    engine = Engine(RedisClient(config.redis), config.credentials, log_budget_bytes)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(run_log_retention_loop(engine))
        while True:
            visits = (
                _simulate_visit(engine, placement)
                for placement, visit_count in VISITS_PER_BATCH.items()
                for _ in range(visit_count)
            )
            await asyncio.gather(asyncio.sleep(BATCH_INTERVAL_S), *visits)


async def _simulate_visit(engine: Engine, placement: str) -> None:
    with suppress(AdbanditError):  # the placement may be reset or deleted at any time
        context = {"topic": random.choice(TOPICS), "device": random.choice(DEVICES)}
        request = ChooseRequest(placement=placement, context=context)
        [decision] = await engine.choose_ads([request])
        if decision:
            data = decision.ad.settings.data or {}
            ctr, ctr_by_topic = data.get("simulated_ctr"), data.get("simulated_ctr_by_topic")
            if isinstance(ctr_by_topic, dict):
                ctr = ctr_by_topic.get(context["topic"], ctr)
            decision_id = decision.id.decode()
            await engine.record_view(decision_id)
            if random.random() < (ctr if isinstance(ctr, int | float) else DEFAULT_CTR):
                await engine.record_feedback(decision_id, 1.0)
                if random.random() < CONVERSION_RATE:
                    await engine.record_conversion(ConversionRequest(click_id=decision_id))
