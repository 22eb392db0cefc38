"""Matplotlib figures in one style. They need no display and do not use pyplot's global state."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from adbandit.domain.array_types import FloatArray
from adbandit.offline.io.formats import PLOT_SUFFIXES, validate_output_path

AD_COLORS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is gray, as are other ads
VERDICT_COLORS = {True: "C2", False: "C3", None: "C0"}
MAX_GRID_COLUMNS = 3
MAX_LABEL_LENGTH = 24


class PolicyCurves(Protocol):
    policy: str
    regret_curve: FloatArray  # (checkpoints,)
    impressions: FloatArray  # (checkpoints, ads), cumulative


class SimulationCurves(Protocol):
    checkpoints: list[int]
    ads: list[str]

    @property
    def results(self) -> Sequence[PolicyCurves]: ...


class IntervalRow(NamedTuple):
    label: str
    estimate: tuple[float, float, float] | None  # mean, lower bound, upper bound
    beats_baseline: bool | None


class IntervalPanel(NamedTuple):
    title: str
    metric: str
    is_percentage: bool
    baseline: tuple[float, float, float] | None
    rows: list[IntervalRow]


def create_figure(width: float = 8, height: float = 4) -> Figure:
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def style_axes(axes: Axes, title: str, x: str = "", y: str = "") -> Axes:
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    return axes


def save_figure(figure: Figure, path: Path | str | None) -> Figure:
    if path is not None:
        validate_output_path(Path(path), PLOT_SUFFIXES)
        figure.savefig(path)
    return figure


def plot_simulation(simulation: SimulationCurves) -> Figure:
    """Plot the regret curves, and below them each policy's traffic share by ad."""
    results, rounds = simulation.results, [0, *simulation.checkpoints]
    column_count = min(len(results), MAX_GRID_COLUMNS)
    row_count = math.ceil(len(results) / column_count)
    figure = create_figure(9, 3.2 + 2.3 * row_count)
    grid = figure.add_gridspec(1 + row_count, column_count, height_ratios=[1.4] + [1] * row_count)
    regret_axes = style_axes(figure.add_subplot(grid[0, :]), "Mean regret", "round", "regret")
    impressions = np.sum([result.impressions[-1] for result in results], axis=0)
    top_ads = np.sort(np.argsort(-impressions)[: len(AD_COLORS)])
    labels = [simulation.ads[ad][:MAX_LABEL_LENGTH].replace("$", r"\$") for ad in top_ads]

    for index, result in enumerate(results):
        regret_axes.plot(rounds, [0, *result.regret_curve], label=result.policy)
        shares = np.diff(result.impressions, axis=0, prepend=0)[:, top_ads].T / np.diff(rounds)
        row, column = divmod(index, column_count)
        axes = figure.add_subplot(grid[1 + row, column], facecolor="0.8")
        areas = axes.stackplot(rounds, np.c_[shares[:, 0], shares], colors=AD_COLORS, step="pre")
        style_axes(axes, result.policy, "round", "" if column else "share").grid(False)
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in figure.axes:
        axes.set_xlim(0, rounds[-1])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    regret_axes.set_ylim(bottom=0)
    regret_axes.legend(frameon=False)
    figure.legend(areas, labels, loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    return figure


def plot_intervals(panels: Sequence[IntervalPanel]) -> Figure:
    """Plot estimates with their confidence intervals against a logged baseline."""
    figure = create_figure(8, sum(1.3 + 0.4 * len(panel.rows) for panel in panels))
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        style_axes(axes, panel.title, f"{panel.metric} and its 95% interval")
        if panel.is_percentage:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        if panel.baseline:
            mean, low, high = panel.baseline
            axes.axvspan(low, high, color="0.9")
            axes.axvline(mean, color="0.4", linestyle="--", label="logged")
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
        for y, row in enumerate(panel.rows):
            if row.estimate:
                mean, low, high = row.estimate
                axes.plot([low, high], [y, y], color=VERDICT_COLORS[row.beats_baseline])
                axes.plot(mean, y, "o", color=VERDICT_COLORS[row.beats_baseline])
            else:
                axes.text(0.01, y, "no estimate", transform=axes.get_yaxis_transform(), va="center")
        axes.set_yticks(range(len(panel.rows)), [row.label for row in panel.rows], parse_math=False)
        axes.set_ylim(len(panel.rows) - 0.5, -0.5)
    return figure
