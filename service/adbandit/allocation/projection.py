"""Predicts whether a campaign will reach its goal."""

import math
from typing import NamedTuple

from adbandit.allocation.pacer import MAX_LEAD_FRACTION, MAX_LEAD_S, PacingState
from adbandit.allocation.plan import DeliveryPlan

RISK_THRESHOLD = 0.98  # a goal is at risk if less than this fraction of it is projected
NOISE_DEVIATIONS = 3
MIN_PROGRESS, MIN_ELAPSED_S = 0.05, 6 * 3600  # nothing is at risk before one of these has passed


class Projection(NamedTuple):
    """In the units of the goal."""

    expected: float  # by now
    projected: float  # at the end of the flight
    is_at_risk: bool


def project_delivery(
    plan: DeliveryPlan,
    now: float,
    *,
    delivered: float,
    units_per_impression: float = 1.0,
    state: PacingState | None = None,
) -> Projection:
    """Extrapolate the recent delivery per unit of traffic, or without `state` the flight's."""
    progress = plan.compute_progress(now)
    expected = plan.goal * progress
    if progress >= 1 or delivered >= plan.goal:
        return Projection(expected, delivered, delivered < plan.goal)
    is_early = progress < MIN_PROGRESS and now - plan.starts_at < MIN_ELAPSED_S
    if is_early or expected - delivered <= plan.goal * _compute_tolerance(plan):
        return Projection(expected, plan.goal, False)
    if state and state.recent_progress:
        impressions, target = state.recent_impressions, state.recent_target
        # Time since the last tick had no delivery.
        window = state.recent_progress + max(progress - plan.compute_progress(state.time), 0)
        target *= window / state.recent_progress
    else:
        impressions, target = delivered / units_per_impression, expected / units_per_impression
        window = progress
    projected = delivered + impressions * units_per_impression * (1 - progress) / window
    meets_target = impressions + NOISE_DEVIATIONS * math.sqrt(target) >= RISK_THRESHOLD * target
    if meets_target or projected >= RISK_THRESHOLD * plan.goal:
        return Projection(expected, plan.goal, False)
    return Projection(expected, projected, True)


def _compute_tolerance(plan: DeliveryPlan) -> float:
    """Return the fraction of the goal by which the pacer may lag in normal operation."""
    return min(MAX_LEAD_S / (plan.ends_at - plan.starts_at), MAX_LEAD_FRACTION)
