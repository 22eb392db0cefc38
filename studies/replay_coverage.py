"""Measures the bias of replay and the coverage of its intervals on synthetic logs.

python -m studies.replay_coverage [LOG_COUNT] [context-free|contextual]
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from adbandit.domain.array_types import FloatArray
from adbandit.offline.replay import replay
from adbandit.offline.replay.result import PolicyResult
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.population import Population

AD_COUNT = 4
CTR = np.array([0.02, 0.05, 0.08, 0.11])
LOGGER_REFRESH_ROWS = 50
CONTEXT_FREE_POLICIES = ["uniform", "fixed:ad=3", "ucb", "etc", "greedy", "thompson", "auto"]
CONTEXTUAL_POLICIES = ["linucb", "auto"]
TRUTH_RUNS = 2000
CONTEXTUAL_TRUTH_RUNS = 60
CONTEXTUAL_TRUTH_REFRESH = 20

# Each topic has its own best ad, mobile visitors click half as often, and country is noise.
POPULATION_CONTEXTS = [
    {"topic": (topic,), "device": (device,), "country": (country,)}
    for topic in ("python", "sql", "rust")
    for device in ("desktop", "mobile")
    for country in ("us", "de")
]
POPULATION = Population(
    features=["topic", "device", "country"],
    contexts=POPULATION_CONTEXTS,
    shares=np.repeat([0.5, 0.3, 0.2], 4) / 4,
    ctr=np.array(
        [np.roll(2 * CTR, shift) * factor for shift in range(3) for factor in (1, 1, 0.5, 0.5)]
    ),
)

# Maps impressions and clicks, shaped (logs, ads), to probabilities of the same shape.
type LoggingPolicy = Callable[[FloatArray, FloatArray], FloatArray]


def log_uniformly(impressions: FloatArray, clicks: FloatArray) -> FloatArray:
    return np.full(impressions.shape, 1 / AD_COUNT)


def log_mostly_first_ad(impressions: FloatArray, clicks: FloatArray) -> FloatArray:
    return np.broadcast_to([0.85, 0.05, 0.05, 0.05], impressions.shape)


def log_epsilon_greedy(impressions: FloatArray, clicks: FloatArray) -> FloatArray:
    leaders = ((clicks + 1) / (impressions + 2)).argmax(axis=1)
    return 0.05 + 0.8 * np.eye(AD_COUNT)[leaders]


class LogKind(NamedTuple):
    logging_policy: LoggingPolicy
    row_count: int
    ctr: FloatArray = CTR
    value: FloatArray = np.ones(AD_COUNT)
    population: Population | None = None


CONTEXT_FREE_KINDS = {
    "uniform": LogKind(log_uniformly, 2000),
    "skewed to the worst ad": LogKind(log_mostly_first_ad, 4000),
    "adaptive": LogKind(log_epsilon_greedy, 4000),
    "CTRs near 0.5%": LogKind(log_uniformly, 4000, np.array([0.003, 0.004, 0.006, 0.007])),
    "values 5, 0.5, 1, 0.2": LogKind(log_uniformly, 4000, value=np.array([5, 0.5, 1, 0.2])),
}
CONTEXTUAL_KINDS = {
    "population, uniform": LogKind(log_uniformly, 8000, population=POPULATION),
    "population, adaptive": LogKind(log_epsilon_greedy, 30_000, population=POPULATION),
}


class Coverage(NamedTuple):
    fraction: float  # of the intervals that contain the true mean
    bias: float  # in standard errors


def generate_logs(kind: LogKind, log_count: int, seed: int = 1) -> pd.DataFrame:
    """Return independent logs in one frame, each as a separate placement."""
    rng, logs = np.random.default_rng(seed), np.arange(log_count)[:, None]
    impressions, clicks = np.zeros((2, log_count, AD_COUNT))
    population, shape, batches = kind.population, (log_count, LOGGER_REFRESH_ROWS), []
    for start in range(0, kind.row_count, LOGGER_REFRESH_ROWS):
        probabilities = kind.logging_policy(impressions, clicks)
        ads = (rng.random((*shape, 1)) > probabilities.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
        visitors = (
            rng.choice(len(population.shares), shape, p=population.shares) if population else 0
        )
        rewards = 1 * (
            rng.random(shape) < (population.ctr[visitors, ads] if population else kind.ctr[ads])
        )
        np.add.at(impressions, (logs, ads), 1)
        np.add.at(clicks, (logs, ads), rewards)
        times = start + np.arange(LOGGER_REFRESH_ROWS)
        batches.append(
            np.broadcast_arrays(logs, times, ads, rewards, probabilities[logs, ads], visitors)
        )
    *columns, visitors = map(np.ravel, zip(*batches, strict=True))
    names = "placement", "time", "ad", "reward", "probability"
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)))
    for feature in population.features if population else []:
        values = pd.Categorical([context[feature][0] for context in population.contexts])
        frame[f"context.{feature}"] = values[visitors]
    return frame.assign(value=kind.value[frame.ad])


def compute_true_mean(kind: LogKind, results: Sequence[PolicyResult]) -> tuple[float, float]:
    """Return a policy's true value per round, and the variance of that figure."""
    policy, population = results[0].policy, kind.population
    shares, ctr = (population.shares, population.ctr) if population else (np.ones(1), [kind.ctr])
    expected_values = ctr * kind.value
    if results[0].rounds is None:
        ad_means = shares @ expected_values
        return ad_means.mean() if policy == "uniform" else ad_means[-1], 0.0
    rounds = round(np.mean([result.rounds for result in results]))
    scenario = {"rounds": rounds, "value": kind.value.tolist()}
    if population:
        scenario |= {"population": population, "refresh": CONTEXTUAL_TRUTH_REFRESH}
    else:
        scenario |= {"ctr": kind.ctr.tolist()}
    runs = CONTEXTUAL_TRUTH_RUNS if population else TRUTH_RUNS
    losses = simulate(scenario, [policy], runs, seed=1).results[0].regrets / rounds
    return shares @ expected_values.max(axis=1) - losses.mean(), losses.var() / runs


def measure_coverage(kind: LogKind, policies: list[str], log_count: int) -> dict[str, Coverage]:
    all_results, coverages = replay(generate_logs(kind, log_count), policies, runs=1).results, {}
    for policy in policies:
        results = [result for result in all_results if result.policy == policy]
        true_mean, truth_variance = compute_true_mean(kind, results)
        means, lows, highs = np.transpose([result.get_objective() for result in results])
        standard_error = np.sqrt(means.var() / log_count + truth_variance)
        coverages[policy] = Coverage(
            np.mean((lows <= true_mean) & (true_mean <= highs)),
            (means.mean() - true_mean) / standard_error,
        )
    return coverages


def print_table(kinds: dict[str, LogKind], policies: list[str], log_count: int) -> None:
    print(f"| log | `{'` | `'.join(policies)}` |\n{'|---' * (1 + len(policies))}|")
    for name, kind in kinds.items():
        coverages = measure_coverage(kind, policies, log_count).values()
        cells = (f"{coverage.fraction:.1%} ({coverage.bias:+.1f})" for coverage in coverages)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()


def main(log_count: str = "200", *sections: str) -> None:
    tables = {
        "context-free": (CONTEXT_FREE_KINDS, CONTEXT_FREE_POLICIES),
        "contextual": (CONTEXTUAL_KINDS, CONTEXTUAL_POLICIES),
    }
    for section in sections or tables:
        print_table(*tables[section], int(log_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
