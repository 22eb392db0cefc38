"""The tables of docs/evaluation/context.md: `python -m studies.context TABLE [FILE ...]`."""

import argparse
import time
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from adbandit.offline.context_bandit import ContextBandit, RequestBatch
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.population import Population
from adbandit.policies import make_policy, sample_ads
from studies.population_generator import FAMILIES, generate_population

EXAMPLES = Path(__file__).parent.parent / "examples/populations"
ROUNDS = 300_000
LINUCB_POLICIES = [f"linucb:alpha={alpha}" for alpha in (0.05, 0.15, 1)]
FIRST_UNSEEN_SEED = 2000  # the model's constants were tuned on lower seeds
BATCH_SIZE = 48

type Rows = Iterator[list[Any]]


def measure_regret(population: Population, policy: str, runs: int, **fields: Any) -> np.ndarray:
    scenario = {"population": population, "rounds": ROUNDS} | fields
    return simulate(scenario, [policy], runs, seed=1).results[0].regrets


def format_mean(regrets: np.ndarray) -> str:
    if len(regrets) == 1:
        return f"{regrets[0]:,.0f}"
    return f"{regrets.mean():,.0f} ± {regrets.std(ddof=1) / len(regrets) ** 0.5:,.0f}"


def compare_policies(populations: dict[str, Population], runs: int) -> Rows:
    yield ["population", "thompson", "best linucb", "auto", "auto ÷ best linucb"]
    ratios = []
    for name, population in populations.items():
        thompson, auto, *peers = (
            measure_regret(population, policy, runs if policy == "auto" else 1)
            for policy in ["thompson", "auto", *LINUCB_POLICIES]
        )
        best_peer = min(peers, key=np.mean)
        ratios.append(auto.mean() / best_peer.mean())
        yield [name, *map(format_mean, (thompson, best_peer, auto)), f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", "", f"{np.exp(np.log(ratios).mean()):.2f}"]


def add_noise_features(population: Population, sizes: list[int], copies: int = 20) -> Population:
    """Repeat each visitor type with independent uniform values of features that have no effect."""
    rng, names = np.random.default_rng(1), [f"noise{index}" for index in range(len(sizes))]
    contexts = [
        {**context, **{name: (str(n),) for name, n in zip(names, rng.integers(sizes), strict=True)}}
        for context in population.contexts
        for _ in range(copies)
    ]
    shares, ctr = population.shares.repeat(copies) / copies, population.ctr.repeat(copies, axis=0)
    features = population.features + names
    return replace(population, features=features, contexts=contexts, shares=shares, ctr=ctr)


def measure_robustness(populations: dict[str, Population], runs: int) -> Rows:
    yield ["population", "10-minute delay", "daily cycle", "10 noise features", "10⁶ values"]
    hourly = tomllib.loads((EXAMPLES / "topic-match.toml").read_text())["hourly"]
    for name, population in populations.items():
        regrets = (
            measure_regret(population, "auto", runs, click_delay_s=600),
            measure_regret(population, "auto", runs, hourly=hourly),
            measure_regret(add_noise_features(population, list(range(2, 32, 3))), "auto", runs),
            measure_regret(add_noise_features(population, [10**6], copies=100), "auto", runs),
        )
        yield [name, *map(format_mean, regrets)]


def serve_batch(bandit: ContextBandit, requests: RequestBatch, eligible, ctr, rng) -> None:
    """Decide, then record the impressions and their immediate clicks."""
    probabilities = bandit.compute_request_probabilities(requests, eligible)
    ads, _ = sample_ads(probabilities, len(ctr), rng)
    bandit.record_decisions(requests, ads)
    is_clicked = rng.random(len(ads)) < ctr[np.arange(len(ads)), ads]
    bandit.record_clicks(requests.select_rows(is_clicked), ads[is_clicked], 1.0)


def create_bandit(population: Population, rng: np.random.Generator) -> ContextBandit:
    ad_ids = [str(ad) for ad in range(population.ctr.shape[1])]
    return ContextBandit(make_policy("auto"), population.features, ad_ids, rng)


def measure_speed(rounds: int = 150_000, rounds_per_second: int = 10_000) -> Rows:
    """Every feature has 20 values and interacts with the ads, which is the costliest case."""
    yield [
        "ads",
        "features",
        "CPU µs per decision",
        "longest refresh, ms",
        "stored, MB",
        "to_bytes, ms",
    ]
    for ad_count, feature_count in (100, 5), (1000, 16):
        rng = np.random.default_rng(1)
        values = rng.integers(20, size=(5000, feature_count))
        effects = rng.normal(0, feature_count**-0.5, (feature_count, 20, ad_count))
        ctr = 0.05 * np.exp(
            sum(table[column] for table, column in zip(effects, values.T, strict=True))
        )
        contexts = [{str(f): (str(value),) for f, value in enumerate(row)} for row in values]
        bandit = create_bandit(Population(list(contexts[0]), contexts, np.ones(0), ctr), rng)
        requests, eligible = RequestBatch.from_contexts(contexts), rng.random(ctr.shape) < 0.75
        start_time, longest_s = time.process_time(), 0.0
        for start in range(0, rounds, BATCH_SIZE):
            refresh_time = time.process_time()
            bandit.refresh_policy(start / rounds_per_second)
            longest_s = max(longest_s, time.process_time() - refresh_time)
            rows = slice(offset := start % (len(ctr) - BATCH_SIZE), offset + BATCH_SIZE)
            serve_batch(bandit, requests.select_rows(rows), eligible[rows], ctr[rows], rng)
        stop_time = time.process_time()
        size = len(bandit.model.to_bytes())
        figures = (
            (stop_time - start_time) / rounds * 1e6,
            longest_s * 1e3,
            size / 1e6,
            (time.process_time() - stop_time) * 1e3,
        )
        yield [ad_count, feature_count, *(f"{figure:.1f}" for figure in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["regret", "generated", "robustness", "speed"])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(EXAMPLES.glob("*.csv.gz")))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    populations = {path.name.split(".")[0]: Population.from_file(path) for path in arguments.files}
    match arguments.table:
        case "regret":
            rows = compare_policies(populations, arguments.runs)
        case "generated":
            generated = {name: generate_population(name, FIRST_UNSEEN_SEED) for name in FAMILIES}
            rows = compare_policies(generated, arguments.runs)
        case "robustness":
            rows = measure_robustness(populations, arguments.runs)
        case _:
            rows = measure_speed()
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
