"""The Prometheus metrics of campaigns, read from their ledgers at each scrape."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from adbandit.billing.settlement import settle_campaign
from adbandit.billing.usage import UsageReader
from adbandit.catalog.campaigns.loading import read_campaigns
from adbandit.concurrency import gather_in_batches
from adbandit.domain.campaign_terms import MICROS
from adbandit.domain.campaigns import CampaignRecord
from adbandit.serving.campaigns.plan import build_delivery_plan, get_goal_progress
from adbandit.storage.redis.client import RedisClient


async def read_campaign_metrics(client: RedisClient, now: float) -> list[Metric]:
    impressions, clicks, spend = (
        CounterMetricFamily(f"adbandit_campaign_{name}", description, labels=["campaign"])
        for name, description in (
            ("impressions", "Impressions of a campaign."),
            ("clicks", "Clicks on a campaign."),
            ("spend", "Charges of a campaign before credits, in the store's currency."),
        )
    )
    delivered, expected = (
        GaugeMetricFamily(f"adbandit_campaign_{name}_ratio", description, labels=["campaign"])
        for name, description in (
            ("delivered", "The fraction of the goal that has been delivered."),
            ("expected", "The fraction of the goal that is due by now."),
        )
    )
    reader = UsageReader(client)

    async def add_campaign(record: CampaignRecord) -> None:
        labels = [record.id]
        totals = await settle_campaign(client, record, only_recent=True, reader=reader)
        impressions.add_metric(labels, totals.impressions)
        clicks.add_metric(labels, totals.clicks)
        spend.add_metric(labels, totals.spend_micros / MICROS)
        if progress := get_goal_progress(record.settings, totals):
            delivered.add_metric(labels, progress.delivered / progress.goal)
            if plan := await build_delivery_plan(client, record, progress.goal, now):
                expected.add_metric(labels, plan.compute_expected(now) / progress.goal)

    await gather_in_batches(add_campaign, await read_campaigns(client))
    return [impressions, clicks, spend, delivered, expected]
