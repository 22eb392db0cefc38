"""The weekly traffic pattern that delivery plans follow."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from adbandit.domain.array_types import FloatArray, IntArray

HOUR_S = 3600
DAY_HOURS = 24
WEEK_HOURS = 168
HISTORY_S = 4 * WEEK_HOURS * HOUR_S
# Each hourly mean is shrunk toward that of the next shorter cycle, with the weight of
# PRIOR_CYCLES observations plus PRIOR_IMPRESSIONS impressions.
PRIOR_CYCLES = 0.1
PRIOR_IMPRESSIONS = 20
MIN_WEIGHT = 0.02  # relative to the mean, so that an hour without history still has a plan
SCHEDULE_SAMPLES_PER_HOUR = 4


class TrafficProfile:
    """The relative traffic in each hour of the week. Index 0 is the first hour of Unix time."""

    def __init__(self, weights: FloatArray | None = None) -> None:
        self.weights = np.ones(WEEK_HOURS) if weights is None else weights
        self._cumulative: list[float] = [0.0, *self.weights.cumsum().tolist()]

    @classmethod
    def from_history(cls, hourly_counts: Mapping[int, float], now: float) -> Self:
        """Fit request counts keyed by the Unix time of the hour. Under a day of them is uniform."""
        counts_by_hour: dict[int, float] = {}
        for start, count in hourly_counts.items():
            if count and start >= now - HISTORY_S - HOUR_S:
                hour = int(start // HOUR_S)
                counts_by_hour[hour] = counts_by_hour.get(hour, 0) + count
        current_hour = int(now // HOUR_S)
        # The first and the current hour are incomplete.
        hours = np.arange(min(counts_by_hour, default=current_hour) + 1, current_hour)
        counts = np.array([counts_by_hour.get(hour, 0) for hour in hours.tolist()], float)
        if len(hours) < DAY_HOURS or not counts.any():
            return cls()
        daily = _estimate_means(hours, counts, np.full(DAY_HOURS, counts.mean()))
        weekly = _estimate_means(hours, counts, np.tile(daily, WEEK_HOURS // DAY_HOURS))
        return cls(np.maximum(weekly / weekly.mean(), MIN_WEIGHT))

    def apply_schedule(self, is_scheduled: Callable[[float], bool], now: float) -> TrafficProfile:
        """Keep the traffic at the times of the coming week for which `is_scheduled` is true."""
        first_hour = int(now // HOUR_S)
        sample_indices = np.arange(WEEK_HOURS * SCHEDULE_SAMPLES_PER_HOUR) + 0.5
        times = (first_hour + sample_indices / SCHEDULE_SAMPLES_PER_HOUR) * HOUR_S
        samples = np.reshape([*map(is_scheduled, times.tolist())], (WEEK_HOURS, -1))
        return TrafficProfile(self.weights * np.roll(samples.mean(axis=1), first_hour))

    def integrate_until(self, time: float) -> float:
        """Return the traffic from Unix time 0 to `time`, in hours of weight 1."""
        hour_count, fraction = divmod(time / HOUR_S, 1)
        week_count, hour = divmod(int(hour_count), WEEK_HOURS)
        before, after = self._cumulative[hour : hour + 2]
        return week_count * self._cumulative[-1] + before + fraction * (after - before)


def _estimate_means(hours: IntArray, counts: FloatArray, prior: FloatArray) -> FloatArray:
    """Return the mean count at each hour of a cycle of `len(prior)` hours, shrunk to `prior`."""
    period = len(prior)
    totals = np.bincount(hours % period, counts, period)
    sample_sizes = np.bincount(hours % period, minlength=period)
    prior_weight = PRIOR_CYCLES + PRIOR_IMPRESSIONS / prior
    return (totals + prior_weight * prior) / (sample_sizes + prior_weight)
