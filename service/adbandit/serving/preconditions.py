"""Optimistic concurrency: when a plan is still valid although other workers have committed.

A commit is rejected if concurrent commits have brought a hard limit within reach of its batch.
The test must not depend on which ads were selected: rejecting only the plans that overshoot would
falsify the probabilities of the plans that pass.
"""

from collections.abc import Mapping

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies import Counts
from adbandit.serving.placement_counters import PlacementCounters
from adbandit.storage.commit_writer import CounterPrecondition, Preconditions
from adbandit.storage.schema import CounterColumn, build_counter_field

# An ad within PRECONDITION_THRESHOLD impressions of a limit gets its own precondition, and one
# bound on the placement's total covers the others. If that would exceed TARGET_PRECONDITION_COUNT,
# the threshold is lowered, but not below MIN_PRECONDITION_THRESHOLD.
PRECONDITION_THRESHOLD, MIN_PRECONDITION_THRESHOLD = 4096, 256
TARGET_PRECONDITION_COUNT = 64


def build_preconditions(
    counters: PlacementCounters,
    counts_by_segment: Mapping[int, Counts],
    capacity: FloatArray | None,
    slot_count: int,
) -> Preconditions:
    """`capacity` is each ad's remaining impressions before the batch, or None without caps."""
    table, counts = counters.table, next(iter(counts_by_segment.values()))
    pulls = counts.exploration.pulls if counts.exploration else 0
    limits = []
    if capacity is not None:
        limits.append((capacity, CounterColumn.SERVED, list(range(table.shape[1]))))
    if pulls:
        explored = CounterColumn.EXPLORED
        limits += [(pulls - table[explored, each], explored, [each]) for each in counts_by_segment]

    preconditions, placement_slack = [], 2.0**52
    for remaining, column, segments in limits:
        # Other workers may consume what this batch could not reach anyway.
        slack = np.where(
            counts.live & (remaining > 0), np.maximum(remaining - slot_count, 0), np.inf
        )
        near = np.flatnonzero(slack < _choose_threshold(slack))
        if len(near):
            max_values = table[column, segments][:, near].sum(axis=0) + slack[near]
            numbers = counters.config.ad_numbers[near].tolist()
            for number, max_value in zip(numbers, max_values.tolist(), strict=True):
                fields = [build_counter_field(number, segment) for segment in segments]
                preconditions.append(CounterPrecondition(column, max_value, fields))
            slack[near] = np.inf
        placement_slack = min(placement_slack, float(slack.min()))
    max_served = counters.last_update.served + placement_slack
    return Preconditions(False, max_served, tuple(preconditions), pulls)


def _choose_threshold(slack: FloatArray) -> float:
    if np.count_nonzero(slack < PRECONDITION_THRESHOLD) <= TARGET_PRECONDITION_COUNT:
        return PRECONDITION_THRESHOLD
    lowered = np.partition(slack, TARGET_PRECONDITION_COUNT)[TARGET_PRECONDITION_COUNT]
    return float(max(lowered, MIN_PRECONDITION_THRESHOLD))
