"""Prints the tables of docs/evaluation/regret.md: `python -m studies.regret [SECTION ...]`.

`--cache DIRECTORY` stores results and reuses them, so delete those of a policy that has changed.
"""

import argparse
import csv
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import gmean, sem

from adbandit.domain.array_types import FloatArray
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.offline.simulate.environment import SimulationEnvironment
from adbandit.offline.simulate.scenario import Scenario
from adbandit.policies import Memory, make_policy
from loadtest.markdown import Row, format_markdown_table
from studies.scenario_generator import REPORTING_SEEDS, TUNING_SEEDS, generate_scenario

SEED = 1
MAX_REFRESH_COUNT, REFRESH_GROWTH_PARTS = 400, 20
MAX_RATIO, MAX_TAIL_RATIO = 1.05, 1.25
CELLS_PER_RUN = 10  # a scenario with more ads gets proportionally fewer runs
MIN_RUN_COUNT = 4
STEADY_CTR = [0.021, 0.013, 0.032, 0.017, 0.027]


class CoarseEnvironment(SimulationEnvironment):
    """Bounds the run time: every policy skips refreshes as the data grows."""

    def _compute_refresh_rounds(self, completed_rounds: int) -> int:
        max_rounds = self._scenario.rounds // MAX_REFRESH_COUNT
        coarse_rounds = min(completed_rounds // REFRESH_GROWTH_PARTS, max_rounds)
        return max(self._scenario.refresh, coarse_rounds)


class Comparison(NamedTuple):
    """Each run's regret under the two policies, and `auto`'s lift estimate in each run."""

    thompson: FloatArray
    auto: FloatArray
    lifts: FloatArray  # rows: estimate, low, high, true lift, true baseline

    @property
    def ratio(self) -> float:
        return float(self.auto.mean() / self.thompson.mean())

    @property
    def ratio_error(self) -> float:
        relative_errors = [sem(regrets) / regrets.mean() for regrets in (self.auto, self.thompson)]
        return self.ratio * float(np.hypot(*relative_errors))

    @property
    def tail_ratio(self) -> float:
        return float(np.quantile(self.auto, 0.99) / np.quantile(self.thompson, 0.99))

    @property
    def coverage(self) -> float:
        _, low, high, true_lift, _ = self.lifts
        return float(((low <= true_lift) & (true_lift <= high)).mean())

    def build_row(self) -> Row:
        return {
            "runs": len(self.auto),
            "`thompson`": format_mean(self.thompson),
            "`auto`": format_mean(self.auto),
            "ratio": f"{self.ratio:.2f} ± {self.ratio_error:.2f}",
            "ratio at p99": self.tail_ratio,
        }


@dataclass
class Study:
    run_count: int
    cache_directory: Path | None

    def compare_policies(self, scenario: Scenario) -> Comparison:
        run_count = min(self.run_count, self.run_count * CELLS_PER_RUN // scenario.ad_count)
        measure = partial(run_scenario, scenario, max(run_count, MIN_RUN_COUNT))
        key = scenario.model_dump_json(exclude_defaults=True)
        thompson, auto = (self.load_result(measure, key, name) for name in ("thompson", "auto"))
        return Comparison(thompson[0], auto[0], auto[1:])

    def load_result(
        self, measure: Callable[[str], FloatArray], key: str, policy_name: str
    ) -> FloatArray:
        """`measure(policy_name)`, from the cache if it is there."""
        if self.cache_directory is None:
            return measure(policy_name)
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        path = self.cache_directory / f"{policy_name}-{self.run_count}-{digest}.npy"
        if not path.exists():
            self.cache_directory.mkdir(parents=True, exist_ok=True)
            np.save(path, measure(policy_name))
        result: FloatArray = np.load(path)
        return result


def run_scenario(scenario: Scenario, run_count: int, policy_name: str) -> FloatArray:
    """A column for each run: its regret and, for `auto`, the rows of `Comparison.lifts`."""
    policy = make_policy(policy_name)
    environment = CoarseEnvironment(scenario, policy, run_count, np.random.default_rng(SEED))
    list(environment.run_rounds([scenario.rounds]))
    counts, regrets = environment.bandits.counts, environment.regrets
    if counts.memory is None:
        return regrets[None]
    best_reward, baseline = compute_reference_rewards(scenario)
    columns = []
    for run, regret in enumerate(regrets):
        memory = Memory(*(part[:, run] for part in counts.memory))
        estimate = policy.estimate_lift(replace(counts, memory=memory)) or [np.nan] * 3
        columns.append([regret, *estimate[:3], best_reward - regret - baseline, baseline])
    return np.transpose(columns)


def compute_reference_rewards(scenario: Scenario) -> FloatArray:
    """The expected reward of always showing the best live ad, and that of even rotation."""
    totals = np.zeros(2)
    for interval in scenario.iterate_intervals():
        rewards = (interval.ctr * interval.value)[:, interval.live] * np.mean(scenario.reward_range)
        by_segment = np.array([rewards.max(axis=1), rewards.mean(axis=1)])
        totals += (interval.stop - interval.start) * by_segment @ scenario.segment_shares
    return totals


def format_mean(regrets: FloatArray) -> str:
    digits = int(regrets.mean() < 100)
    return f"{regrets.mean():,.{digits}f} ± {sem(regrets):.{digits}f}"


def print_comparisons(title: str, comparisons: dict[str, Comparison]) -> None:
    rows = [{title: name, **comparison.build_row()} for name, comparison in comparisons.items()]
    mean_ratio = gmean([comparison.ratio for comparison in comparisons.values()])
    print(f"\n{format_markdown_table(rows)}\n\nGeometric mean: {mean_ratio:.3f}", flush=True)


def report_generated(study: Study, seeds: range) -> None:
    groups: dict[str, list[Comparison]] = defaultdict(list)
    losses = {}
    for seed in seeds:
        scenario, labels = generate_scenario(seed)
        comparison = study.compare_policies(scenario)
        for label in ["all", *labels]:
            groups[label].append(comparison)
        if comparison.ratio - 2 * comparison.ratio_error > MAX_RATIO:
            losses[f"{seed}: {scenario.ad_count} ads, {', '.join(labels)}"] = comparison
    rows: list[Row] = [
        {
            "scenarios": label,
            "count": len(group),
            "geometric mean": gmean([item.ratio for item in group]),
            "worst": max(item.ratio for item in group),
            f"above {MAX_RATIO}": sum(item.ratio > MAX_RATIO for item in group),
            f"above {MAX_TAIL_RATIO} at p99": sum(
                item.tail_ratio > MAX_TAIL_RATIO for item in group
            ),
            "lift coverage": f"{np.mean([item.coverage for item in group]):.0%}",
        }
        for label, group in sorted(groups.items())
    ]
    estimate, low, high, true_lift, baseline = np.transpose(
        [item.lifts[:, 0] for item in groups["all"]]
    )
    print(f"\n{format_markdown_table(rows)}\n\nMedians, as shares of even rotation's reward:")
    for name, amounts in [
        ("lift", true_lift),
        ("error of its estimate", abs(estimate - true_lift)),
        ("half-width of its interval", (high - low) / 2),
    ]:
        print(f"- {name}: {np.nanmedian(amounts / baseline):.1%}")
    if losses:
        print_comparisons(f"above {MAX_RATIO} by two standard errors", losses)


def report_directory(study: Study, directory: Path) -> None:
    paths = sorted(directory.glob("*.toml"))
    comparisons = {path.stem: study.compare_policies(Scenario.from_file(path)) for path in paths}
    print_comparisons(str(directory), comparisons)


def iterate_steady_scenarios() -> Iterator[tuple[str, dict[str, Any]]]:
    for rounds in 100_000, 1_000_000, 10_000_000:
        yield f"{rounds:,} rounds", {"rounds": rounds, "rounds_per_hour": 10_000_000 / 8760}
    for hours in 1, 6:
        yield f"clicks reported every {hours} h", {"click_batch_s": hours * 3600}


def report_steady(study: Study) -> None:
    defaults = {"ctr": STEADY_CTR, "rounds": 200_000, "refresh": 200}
    comparisons = {
        name: study.compare_policies(Scenario.from_fields(defaults | fields))
        for name, fields in iterate_steady_scenarios()
    }
    print_comparisons("five steady ads", comparisons)


def run_headline_tests(path: Path, run_count: int, policy_name: str) -> FloatArray:
    """Each run's regret, summed over a table of tests whose observed CTRs are taken as true."""
    tests, tests_by_size = defaultdict(list), defaultdict(list)
    with path.open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            tests[row["test"]].append((int(row["impressions"]), int(row["clicks"])))
    for ads in sorted(tests.values(), key=lambda ads: sum(impressions for impressions, _ in ads)):
        tests_by_size[len(ads)].append(ads)

    rng, total_regrets, refresh = np.random.default_rng(SEED), np.zeros(run_count), 10
    for ad_count, group in tests_by_size.items():
        for batch in np.array_split(np.array(group), len(group) * run_count // 1000 + 1):
            impressions, clicks = batch.repeat(run_count, axis=0).transpose(2, 0, 1)
            ctr, rounds = clicks / impressions, impressions.sum(axis=1)
            bandits = BanditBatch(make_policy(policy_name), len(ctr), np.ones(ad_count, bool), rng)
            cell_indices = bandits.get_cell_indices(*np.indices(ctr.shape)).ravel()
            for start in range(0, rounds.max(), refresh):
                bandits.refresh_policy(start)
                round_counts = np.clip(rounds - start, 0, refresh)
                draws = rng.multinomial(round_counts, bandits.compute_probabilities()[:, 0])
                bandits.record_impressions(cell_indices, draws.ravel())
                bandits.record_rewards(cell_indices.repeat(rng.binomial(draws, ctr).ravel()))
            regrets = bandits.counts.impressions[:, 0] * (ctr.max(axis=1, keepdims=True) - ctr)
            total_regrets += regrets.sum(axis=1).reshape(-1, run_count).sum(axis=0)
    return total_regrets


def report_upworthy(study: Study, path: Path) -> None:
    measure = partial(run_headline_tests, path, MIN_RUN_COUNT)
    key = path.read_text()
    thompson, auto = (study.load_result(measure, key, name) for name in ("thompson", "auto"))
    print_comparisons("headline tests", {"sum": Comparison(thompson, auto, np.empty(0))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        default=[
            "generated",
            "scenarios",
            *map(str, sorted(Path("scenarios").glob("*/"))),
            "steady",
        ],
        help="generated, tuning, steady, or a directory of scenario files",
    )
    parser.add_argument("--runs", type=int, default=200, help="for scenarios with up to 10 ads")
    parser.add_argument("--seeds", type=int, default=60, help="the number of generated scenarios")
    parser.add_argument("--upworthy", type=Path, help="a CSV of test, ad, impressions, clicks")
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY")
    arguments = parser.parse_args()
    study = Study(arguments.runs, arguments.cache)
    for section in arguments.sections:
        match section:
            case "generated":
                report_generated(study, REPORTING_SEEDS[: arguments.seeds])
            case "tuning":
                report_generated(study, TUNING_SEEDS[: arguments.seeds])
            case "steady":
                report_steady(study)
            case _:
                report_directory(study, Path(section))
    if arguments.upworthy:
        report_upworthy(study, arguments.upworthy)


if __name__ == "__main__":
    main()
