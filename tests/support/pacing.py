"""Runs the pacer against a model of traffic that is independent of the allocator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from adbandit.allocation.pacer import PacingState, estimate_ctr, update_pacing
from adbandit.allocation.plan import DeliveryPlan


@dataclass
class PacedCampaign:
    plan: DeliveryPlan
    reach: float = 1.0  # it is eligible for the first `reach` of all visitors
    ctr: float | None = None  # set for a click goal
    impressions: int = 0
    delivered: int = 0
    state: PacingState | None = None


def run_ticks(
    campaigns: Sequence[PacedCampaign],
    request_rate: Callable[[float], float],
    interval_s: float = 1.0,
    seed: int = 0,
) -> Iterator[float]:
    """Yield the time after each tick. `request_rate` maps a time to requests per second."""
    rng = np.random.default_rng(seed)
    boundaries = sorted({0.0, *(campaign.reach for campaign in campaigns)})
    for now in np.arange(0, max(each.plan.ends_at for each in campaigns), interval_s).tolist():
        active = [each for each in campaigns if each.plan.starts_at <= now < each.plan.ends_at]
        states = []
        for each in active:
            each.state = update_pacing(
                each.state,
                each.plan,
                now,
                delivered=each.delivered,
                impressions=each.impressions,
                units_per_impression=(
                    estimate_ctr(each.delivered, each.impressions) if each.ctr else 1
                ),
                interval_s=interval_s,
            )
            states.append(each.state)
        weights = np.exp([state.bid for state in states]) * [s.headroom > 0 for s in states]
        demand = np.zeros(len(active))
        for reach, share in zip(boundaries[1:], np.diff(boundaries), strict=True):
            odds = np.append(weights * [each.reach >= reach for each in active], 1)
            request_count = rng.poisson(request_rate(now) * interval_s * share)
            demand += rng.multinomial(request_count, odds / odds.sum())[:-1]
        for each, state, count in zip(active, states, demand, strict=True):
            served = int(min(count, state.headroom))
            each.impressions += served
            each.delivered += rng.binomial(served, each.ctr) if each.ctr else served
        yield now + interval_s
