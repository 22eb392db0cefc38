"""Reproduces the textbook results in docs/evaluation/theory.md: `python -m studies.theory`.

Prints the table, writes the plots, and exits with status 1 if a claim does not hold.
"""

import sys
from collections.abc import Callable, Iterator
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.offline.plots import create_figure, save_figure, style_axes
from adbandit.policies import Counts, make_policy
from loadtest.markdown import format_markdown_table

DELTA = 0.05


class Claim(NamedTuple):
    description: str
    expected: str
    measured: str
    holds: bool


class RegretBound(NamedTuple):
    """A bound that grows as T^a × K^b × log_factor(K, T), for T rounds and K ads."""

    policy_template: str  # {} is replaced by T
    exponents: dict[str, float]
    log_factor: Callable[[int, int], float]


REGRET_BOUNDS = {
    "greedy": RegretBound("greedy", {"T": 1}, lambda k, t: 1),
    "etc": RegretBound(
        "etc:horizon={},delta=0.05",
        {"T": 2 / 3, "K": 1 / 3},
        lambda k, t: log(k / DELTA) ** (1 / 3),
    ),
    "epsilon-greedy": RegretBound(
        "epsilon-greedy:horizon={}", {"T": 2 / 3, "K": 1 / 3}, lambda k, t: sqrt(log(k * t))
    ),
    "ucb": RegretBound(
        "ucb:horizon={}", {"T": 1 / 2, "K": 1 / 2}, lambda k, t: sqrt(log(k * t / DELTA))
    ),
}


def run_policy(
    policy_template: str,
    ctr: FloatArray,
    rounds: int,
    on_round: Callable[[Counts], None] | None = None,
) -> Counts:
    """Simulate one run per row of `ctr`, with immediate feedback, and return the final counts."""
    rng, run_indices = np.random.default_rng(rounds), np.arange(len(ctr))
    policy = make_policy(policy_template.format(rounds))
    bandits = BanditBatch(policy, len(ctr), np.ones(ctr.shape[1], bool), rng)
    for round_index in range(rounds):
        bandits.refresh_policy(round_index)
        ads = bandits.pick_ads()[:, 0]
        cells = bandits.get_cell_indices(run_indices, ads)
        is_clicked = rng.random(len(ads)) < ctr[run_indices, ads]
        is_exploration = bandits.record_impressions(cells)
        bandits.record_rewards(
            cells[is_clicked],
            is_exploration=None if is_exploration is None else is_exploration[is_clicked],
        )
        if on_round:
            on_round(bandits.counts)
    return bandits.counts


def build_ctrs(ad_count: int, gaps: FloatArray, runs: int) -> FloatArray:
    """Return `runs` rows per gap, with ad 0 at 0.5 + gap / 2 and the others at 0.5 - gap / 2."""
    return 0.5 + np.repeat(gaps, runs)[:, None] * np.where(np.arange(ad_count) == 0, 0.5, -0.5)


def measure_regret(
    policy_template: str, ad_count: int, rounds: int, gaps: FloatArray, runs: int
) -> FloatArray:
    """Return the regret, shaped [gaps, runs]."""
    counts = run_policy(policy_template, build_ctrs(ad_count, gaps, runs), rounds)
    return (rounds - counts.impressions[:, 0, 0]).reshape(-1, runs) * gaps[:, None]


def check_greedy_failure_rate(runs: int = 100_000, rounds: int = 100) -> Iterator[Claim]:
    """Check how often `greedy` commits to the worse of two ads at 0.6 and 0.4."""
    counts = run_policy("greedy", build_ctrs(2, np.array([0.2]), runs), rounds)
    assert counts.exploration
    is_inverted = (counts.exploration.reward[:, 0] == (0, 1)).all(axis=1)
    worse_ad_impressions = counts.impressions[:, 0, 1] - 1  # after exploration
    regret_per_round = 0.2 * worse_ad_impressions[is_inverted].mean() / (rounds - 2)
    for description, expected, measured in (
        ("`greedy` observes the rewards (0, 1)", 0.16, is_inverted.mean()),
        ("its regret per round after that", 0.2, regret_per_round),
        ("it commits to the worse ad, ties included", 0.4, (worse_ad_impressions > 0).mean()),
    ):
        yield Claim(description, f"{expected}", f"{measured:.3f}", abs(measured - expected) < 0.005)


def check_regret_exponents() -> Iterator[Claim]:
    figure = create_figure(9, 3.6)
    rounds_axes, ads_axes = figure.subplots(1, 2)
    style_axes(rounds_axes, "Two ads", "rounds T", "regret on the worst gap")
    style_axes(ads_axes, "100,000 rounds", "ads K", "regret on the worst gap")
    sizes = {rounds: (2, rounds) for rounds in (1_000, 3_000, 10_000, 30_000, 100_000)}
    yield from _fit_exponents(rounds_axes, "T", sizes, np.geomspace(0.005, 1, 16), runs=100)
    sizes = {ad_count: (ad_count, 100_000) for ad_count in (64, 128, 256, 512)}
    yield from _fit_exponents(ads_axes, "K", sizes, np.geomspace(0.088, 1, 8), runs=3)
    save_figure(figure, "docs/img/theory-growth.png")


def _fit_exponents(
    axes, variable: str, sizes: dict[int, tuple[int, int]], gaps: FloatArray, runs: int
) -> Iterator[Claim]:
    """Plot worst-case regret against `variable`. `sizes` maps each of its values to (K, T)."""
    values = list(sizes)
    for index, (name, bound) in enumerate(REGRET_BOUNDS.items()):
        if (expected := bound.exponents.get(variable)) is None:
            continue
        regrets = [
            measure_regret(bound.policy_template, *size, gaps, runs).mean(axis=1).max()
            for size in sizes.values()
        ]
        normalized_regrets = np.divide(
            regrets, [bound.log_factor(*size) for size in sizes.values()]
        )
        raw_slope = np.polyfit(np.log(values), np.log(regrets), 1)[0]
        slope = np.polyfit(np.log(values), np.log(normalized_regrets), 1)[0]
        axes.loglog(
            values, regrets, "o-", color=f"C{index}", label=f"{name}: slope {raw_slope:.2f}"
        )
        yield Claim(
            f"`{name}`, exponent of {variable}",
            f"{expected:.2f}",
            f"{slope:.2f} ({raw_slope:.2f} with the logarithm)",
            abs(slope - expected) < 0.1,
        )
    axes.minorticks_off()
    axes.set_xticks(values, [f"{value:,}" for value in values])
    axes.legend(frameon=False)


def check_upper_bounds(ad_count: int = 5, rounds: int = 10_000, runs: int = 400) -> Iterator[Claim]:
    """Check the upper bounds of `etc` and `lcb`."""
    gaps, pulls = np.array([0.02, 0.05, 0.1, 0.2, 0.5, 1]), 400
    bound = pulls * ad_count + 2 * rounds * sqrt(log(ad_count / DELTA) / pulls)
    regret = measure_regret(f"etc:pulls={pulls}", ad_count, rounds, gaps, runs).max()
    yield _build_upper_bound_claim("`etc`, regret of the worst run", bound, regret)

    gaps = np.array([0.2, 0.4, 0.8])
    impressions = measure_regret("lcb:horizon={}", 2, rounds, gaps, runs).mean(axis=1) / gaps
    for gap, measured in zip(gaps, impressions, strict=True):
        bound = 16 * log(rounds) / gap**2 + 3
        yield _build_upper_bound_claim(f"`lcb`, impressions of an ad {gap} worse", bound, measured)


def _build_upper_bound_claim(description: str, bound: float, measured: float) -> Claim:
    return Claim(description, f"≤ {bound:,.0f}", f"{measured:,.0f}", measured <= bound)


def check_interval_coverage(
    ad_count: int = 5, rounds: int = 2_000, runs: int = 2_000
) -> Iterator[Claim]:
    ctr = build_ctrs(ad_count, np.array([0.1]), runs)
    ucb, ucb_missed = make_policy(f"ucb:horizon={rounds}"), np.zeros(runs, bool)

    def record_misses(counts: Counts) -> None:
        error = abs(counts.reward / np.maximum(counts.impressions, 1) - ctr[:, None])
        ucb_missed[(error > ucb.describe(counts)["bonus"]).any(axis=(1, 2))] = True

    run_policy(str(ucb), ctr, rounds, record_misses)
    pulls = 400
    means = run_policy(f"etc:pulls={pulls}", ctr, pulls * ad_count).reward[:, 0] / pulls
    etc_missed = (abs(means - ctr) > sqrt(log(ad_count / DELTA) / pulls)).any(axis=1)
    for scope, missed in (
        ("`ucb`, in every round", ucb_missed),
        ("`etc`, after exploring", etc_missed),
    ):
        coverage = 1 - missed.mean()
        yield Claim(
            f"{scope}: all intervals hold",
            f"≥ {1 - DELTA}",
            f"{coverage:.4f}",
            coverage >= 1 - DELTA,
        )


def check_lower_bound(runs: int = 100) -> Iterator[Claim]:
    sizes = [(ad_count, rounds) for rounds in (500, 2_000, 8_000) for ad_count in (4, 16)]
    labels = [f"{ad_count} × {rounds:,}" for ad_count, rounds in sizes]
    policy_templates = [bound.policy_template for bound in REGRET_BOUNDS.values()]
    policy_templates += ["lcb:horizon={}", "kl-ucb", "thompson", "auto", "uniform"]
    figure = create_figure(7, 3.6)
    axes = style_axes(figure.subplots(), "A gap of √(K/T)", "K × T", "regret ÷ √(KT)")
    min_ratio = np.inf
    for template in policy_templates:
        ratios = [
            measure_regret(template, k, t, np.array([sqrt(k / t)]), runs).mean() / sqrt(k * t)
            for k, t in sizes
        ]
        axes.plot(labels, ratios, "o-", label=template.partition(":")[0])
        min_ratio = min(min_ratio, *ratios)
    axes.set_ylim(0, 1)
    figure.legend(loc="outside right center", frameon=False)
    save_figure(figure, "docs/img/theory-hard.png")
    yield Claim(
        "hard instances, the lowest regret ÷ √(KT)", "≥ 0.05", f"{min_ratio:.2f}", min_ratio >= 0.05
    )


def main() -> None:
    claims = [
        *check_greedy_failure_rate(),
        *check_regret_exponents(),
        *check_upper_bounds(),
        *check_interval_coverage(),
        *check_lower_bound(),
    ]
    rows = [
        {"claim": claim.description, "theory": claim.expected, "measured": claim.measured}
        for claim in claims
    ]
    print(format_markdown_table(rows))
    if failures := [claim.description for claim in claims if not claim.holds]:
        sys.exit(f"Not reproduced: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
