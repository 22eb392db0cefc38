"""Records what the service acknowledged, and audits the stored counts against that."""

import time
from collections import Counter
from datetime import date

from adbandit.analytics.preview import PlacementPreview
from adbandit.billing.invoices import read_invoices
from adbandit.cli.storage import run_store_operation
from tests.chaos.campaigns import (
    CAMPAIGN_PLACEMENTS,
    CAMPAIGNS,
    compute_charge_micros,
    compute_impression_limit,
)
from tests.chaos.placements import EXPLORATION_PULLS, FREQUENCY_CAP, IMPRESSION_CAP, PLACEMENTS
from tests.support.servers import wait_until


class Ledger:
    """Counters are keyed by (placement, ad id). `violations` lists every broken invariant."""

    def __init__(self):
        self.violations = []
        self.totals = Counter()
        self.responses_by_placement = Counter()
        self.max_503_latency_s = 0.0
        self.invoiced_micros = 0
        self.completed_campaigns = set()
        self._decision_ids = set()
        self._impressions_by_user_and_ad = Counter()
        self._conversions = Counter()
        # The stored counts at the last audit.
        self._audited_impressions, self._audited_clicks = Counter(), Counter()
        # Since the last audit. An indeterminate request's ad id is None if it is unknown.
        self._impressions, self._clicks, self._indeterminate = Counter(), Counter(), Counter()

    def check_invariant(self, holds, violation):
        if not holds:
            self.violations.append(violation)

    def record_decision(self, placement, user, decision):
        ad_id, decision_id = decision["ad_id"], decision["decision_id"]
        self.totals["decisions"] += 1
        self._impressions[placement, ad_id] += 1
        self.check_invariant(
            decision_id not in self._decision_ids, f"{placement}: a decision id was issued twice"
        )
        self._decision_ids.add(decision_id)
        if placement == "frequency":
            self._impressions_by_user_and_ad[user, ad_id] += 1
            self.check_invariant(
                self._impressions_by_user_and_ad[user, ad_id] <= FREQUENCY_CAP,
                f"{placement}/{ad_id}: {user} exceeded the frequency cap of {FREQUENCY_CAP}",
            )

    def record_indeterminate_request(self, placement, ad_id):
        self._indeterminate[placement, ad_id] += 1

    def record_click(self, placement, ad_id):
        self.totals["clicks"] += 1
        self._clicks[placement, ad_id] += 1

    def record_conversion(self, placement, ad_id):
        self._conversions[placement, ad_id] += 1

    def audit_counts(self, admin_client):
        """Compare the changes in /stats since the last audit with the acknowledgements."""
        for placement in PLACEMENTS:
            ads = _read_stats(admin_client, placement)["ads"]
            excess_count = sum(self._audit_ad(placement, ad) for ad in ads)
            excess_count -= self._indeterminate[placement, None]
            self.check_invariant(
                excess_count <= 0, f"{placement}: {excess_count} impressions were counted twice"
            )
        for counter in self._impressions, self._clicks, self._indeterminate:
            counter.clear()

    def audit_context_model(self, redis_url):
        """The workers' checkpoint plus the stream after it must hold each impression once."""
        preview = run_store_operation(
            redis_url, None, lambda client: PlacementPreview.load(client, "contextual", time.time())
        )
        model = preview.sampler.learner.model
        model.refresh(preview.sampler.build_placement_counts(preview.now), preview.now)
        learned = model.vocabulary.impression_count
        counted = preview.counters.last_update.served
        self.check_invariant(
            learned == counted, f"contextual: the model has {learned} of {counted} impressions"
        )

    def audit_invoices(self, redis_url):
        """Compare each invoice with the counts that `audit_counts` has just verified."""
        statement = run_store_operation(
            redis_url, None, lambda client: read_invoices(client, date.min, date.max)
        )
        totals = {invoice.advertiser: invoice.total_micros for invoice in statement.invoices}
        for campaign, settings in CAMPAIGNS.items():
            keys = [(placement, f"{campaign}.banner") for placement in CAMPAIGN_PLACEMENTS]
            impressions = sum(self._audited_impressions[key] for key in keys)
            clicks = sum(self._audited_clicks[key] for key in keys)
            invoiced = totals.get(campaign, 0)
            expected = compute_charge_micros(settings, impressions, clicks)
            self.check_invariant(
                invoiced == expected,
                f"{campaign}: invoiced {invoiced} micros instead of {expected}",
            )
            limit = compute_impression_limit(settings)
            self.check_invariant(
                impressions <= limit, f"{campaign}: {impressions} impressions exceed {limit}"
            )
            if impressions == limit:
                self.completed_campaigns.add(campaign)
        self.invoiced_micros = statement.total_micros

    def _audit_ad(self, placement, ad):
        """Return the excess impressions that this ad's indeterminate requests do not explain."""
        key, label = (placement, ad["ad_id"]), f"{placement}/{ad['ad_id']}"
        new_impressions = ad["impressions"] - self._audited_impressions[key]
        new_clicks = ad["clicks"] - self._audited_clicks[key]
        self._audited_impressions[key], self._audited_clicks[key] = ad["impressions"], ad["clicks"]
        excess_count = new_impressions - self._impressions[key]
        self.check_invariant(
            excess_count >= 0, f"{label}: {-excess_count} acknowledged impressions were lost"
        )
        self.check_invariant(
            new_clicks == self._clicks[key],
            f"{label}: {new_clicks} clicks were counted for {self._clicks[key]} acknowledged",
        )
        self.check_invariant(
            ad["conversions"] == self._conversions[key],
            f"{label}: {ad['conversions']} conversions for {self._conversions[key]} acknowledged",
        )
        self.check_invariant(
            ad.get("explored", 0) <= EXPLORATION_PULLS,
            f"{label}: explored more than {EXPLORATION_PULLS} times",
        )
        if placement == "capped":
            self.check_invariant(
                ad["impressions"] <= IMPRESSION_CAP,
                f"{label}: exceeded its cap of {IMPRESSION_CAP}",
            )
            if new_impressions and ad["impressions"] == IMPRESSION_CAP:
                self.totals["caps reached"] += 1
        return max(excess_count - self._indeterminate[key], 0)


def _read_stats(admin_client, placement):
    def request_stats():
        response = admin_client.get(f"/placements/{placement}/stats")
        return response.status_code != 503 and response.raise_for_status().json()

    return wait_until(request_stats)
