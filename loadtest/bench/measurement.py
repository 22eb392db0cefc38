"""Runs the cases of a benchmark interleaved, so that a ratio compares adjacent runs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from loadtest.markdown import Row


class Measurement(NamedTuple):
    columns: dict[str, float]
    speed: float | None = None  # the basis of all ratios; higher is better


type Probe = Callable[[], Measurement]


@dataclass(frozen=True)
class CaseGroup:
    """Cases that are measured together. Each gets a speed ratio to the `relative_to` cases."""

    probes: dict[str, Probe]
    relative_to: Sequence[str] = ()
    labels: Row = field(default_factory=dict)  # leading columns, the same for each case
    min_rounds: int = 1
    time_budget_s: float = math.inf  # no further round starts after this


def measure_group(group: CaseGroup, reference: CaseGroup | None, round_count: int) -> list[Row]:
    """Return a row of medians per case. `reference` is the same group on another installation."""
    results: dict[str, list[Measurement]] = {case: [] for case in group.probes}
    reference_results: dict[str, list[Measurement]] = {case: [] for case in group.probes}
    deadline = time.monotonic() + group.time_budget_s * (2 if reference else 1)
    for round_index in range(max(round_count, group.min_rounds)):
        if round_index and time.monotonic() > deadline:
            break
        for case, probe in group.probes.items():
            runs = [(probe, results[case])]
            if reference and case in reference.probes:
                runs.append((reference.probes[case], reference_results[case]))
            # Alternating the order cancels any advantage of running first.
            for run_probe, measurements in reversed(runs) if round_index % 2 else runs:
                measurements.append(run_probe())

    rows = []
    for case, measurements in results.items():
        row = group.labels | {"case": case} | _compute_medians(measurements)
        for other_case in group.relative_to:
            row[f"× {other_case}"] = _compute_speed_ratio(measurements, results[other_case])
        if reference_measurements := reference_results[case]:
            medians = _compute_medians(reference_measurements)
            row |= {f"reference {column}": value for column, value in medians.items()}
            if measurements[0].speed:
                row["× reference"] = _compute_speed_ratio(measurements, reference_measurements)
        rows.append(row)
    return rows


def _compute_medians(measurements: list[Measurement]) -> Row:
    """An integer column stays one."""
    return {
        column: type(value)(median(measurement.columns[column] for measurement in measurements))
        for column, value in measurements[0].columns.items()
    }


def _compute_speed_ratio(numerators: list[Measurement], denominators: list[Measurement]) -> float:
    return median(
        numerator.speed / denominator.speed
        for numerator, denominator in zip(numerators, denominators, strict=True)
    )
