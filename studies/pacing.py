"""Measures how closely campaigns follow their plans, and the clicks that they earn when sold out.

python -m studies.pacing delivery [FIRST_SEED] [SEED_COUNT]
python -m studies.pacing clicks [FIRST_SEED] [SEED_COUNT] [POPULATION_FILE ...]
"""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

from adbandit.domain.array_types import FloatArray
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.population import Population
from studies.population_generator import FAMILIES, generate_population

DAY_S = 86_400
DAY_COUNT, CAMPAIGN_COUNT = 30, 20
ROUNDS_PER_HOUR, TICK_ROUNDS = 3000, 250
PEAK_LOAD = 0.9  # the sold fraction of a visitor type's requests on its busiest day
SOLD_OUT_ROUNDS = 300_000


def generate_month(seed: int) -> dict[str, Any]:
    """Return a scenario whose goals are feasible: fixed shares of each visitor type meet them."""
    rng = np.random.default_rng(seed)
    base = generate_population("all-features", seed)
    ctr = base.ctr[:, rng.integers(base.ctr.shape[1], size=CAMPAIGN_COUNT + 1)]
    population = Population(base.features, base.contexts, base.shares, ctr)
    phases = 2 * np.pi * (np.arange(24) / 24 + rng.random((2, 1)))
    hourly = np.exp(rng.uniform(0.5, 1.2) * np.sin(phases[0]) + 0.3 * np.sin(2 * phases[1]))
    daily = np.roll([*rng.uniform(0.9, 1.1, 5), *rng.uniform(0.4, 0.7, 2)], rng.integers(7))
    daily_requests = 24 * ROUNDS_PER_HOUR * np.resize(daily / daily.mean(), DAY_COUNT)

    campaigns: list[dict[str, Any]] = []
    is_targeted = np.zeros((len(ctr), CAMPAIGN_COUNT), np.bool_)
    is_active = np.zeros((CAMPAIGN_COUNT, DAY_COUNT), np.bool_)
    for index in range(CAMPAIGN_COUNT):
        targeting: dict[str, list[str]] = {}
        while base.shares @ is_targeted[:, index] < 0.05:
            targeting = {}
            for feature in rng.choice(base.features, rng.integers(1, 3), replace=False).tolist():
                values = sorted({context[feature][0] for context in base.contexts})
                targeting[feature] = rng.permutation(values)[: -(-len(values) // 2)].tolist()
            is_targeted[:, index] = [
                all(context[key][0] in values for key, values in targeting.items())
                for context in base.contexts
            ]
        day_count = int(rng.integers(7, DAY_COUNT + 1))
        first_day = int(rng.integers(DAY_COUNT - day_count + 1))
        is_active[index, first_day : first_day + day_count] = True
        flight = {"starts_at_s": first_day * DAY_S, "ends_at_s": (first_day + day_count) * DAY_S}
        campaigns.append({"ads": [index], "targeting": targeting} | flight)
    demand = is_targeted * rng.uniform(0.2, 1, CAMPAIGN_COUNT)
    peak_demand = np.maximum((demand @ is_active).max(axis=1, keepdims=True), 1e-9)
    goals = PEAK_LOAD * (base.shares @ (demand / peak_demand)) * (is_active @ daily_requests)
    return {
        "population": population,
        "rounds": DAY_COUNT * 24 * ROUNDS_PER_HOUR,
        "rounds_per_hour": ROUNDS_PER_HOUR,
        "refresh": TICK_ROUNDS,
        "click_delay_s": 60,
        "hourly_traffic": hourly.tolist(),
        "daily_traffic": daily.tolist(),
        "campaigns": {
            f"c{index}": campaign | {"impressions": int(goal)}
            for index, (campaign, goal) in enumerate(zip(campaigns, goals, strict=True))
        },
    }


def measure_delivery(seed: int, policy: str) -> str:
    scenario = generate_month(seed)
    results = simulate(scenario, [policy], 1, seed).results[0].campaign_runs[0]
    fill_rates = [result.impressions / result.goal for result in results]
    delivered = np.array([result.daily_delivered for result in results])
    planned = np.array([result.daily_planned for result in results])
    errors = abs(delivered[planned > 0] / planned[planned > 0] - 1)
    return (
        f"| {seed} | `{policy}` | {min(fill_rates):.2%} | {max(fill_rates):.2%} | {len(errors)} "
        f"| {np.median(errors):.1%} | {errors.max():.1%} | {(errors > 0.05).sum()} |"
    )


@cache
def compute_optimal_ctr(population: Population) -> float:
    """Return the highest CTR at which all ads have equal shares, from the linear program's dual.

    The dual objective is an upper bound at any prices. They minimize a smoothed form of it, which
    is far faster than `linprog`.
    """
    scale = population.compute_mean_ctr().mean()
    values, shares = population.ctr / scale, population.shares

    def evaluate_dual(prices: FloatArray, temperature: float) -> tuple[float, FloatArray]:
        scores = values - prices
        maxima = scores.max(axis=1)
        weights = np.exp(np.maximum((scores - maxima[:, None]) / temperature, -50))
        totals = weights.sum(axis=1)
        objective = shares @ (maxima + temperature * np.log(totals)) + prices.mean()
        return objective, 1 / len(prices) - (shares / totals) @ weights

    prices = np.zeros(values.shape[1])
    for temperature in 0.3, 0.03, 0.003:
        prices = minimize(evaluate_dual, prices, temperature, "L-BFGS-B", jac=True).x
    return float(scale * (shares @ (values - prices).max(axis=1) + prices.mean()))


def run_sold_out(population: Population, seed: int) -> tuple[float, float]:
    """Return the expected clicks of `auto`, and the lowest fraction of a goal that it delivers."""
    ad_count = population.ctr.shape[1]
    goal = SOLD_OUT_ROUNDS // ad_count
    scenario = {
        "population": population,
        "rounds": SOLD_OUT_ROUNDS,
        "campaigns": {f"c{ad}": {"ads": [ad], "impressions": goal} for ad in range(ad_count)},
    }
    result = simulate(scenario, ["auto"], 1, seed).results[0]
    best_clicks = SOLD_OUT_ROUNDS * population.shares @ population.ctr.max(axis=1)
    return best_clicks - result.regrets[0], result.impressions[-1].min() / goal


def measure_clicks(name: str, populations: dict[int, Population]) -> str:
    """`populations` is keyed by seed."""
    rotation, earned, fill_rates, optimum = np.transpose(
        [
            (
                SOLD_OUT_ROUNDS * population.compute_mean_ctr().mean(),
                *run_sold_out(population, seed),
                SOLD_OUT_ROUNDS * compute_optimal_ctr(population),
            )
            for seed, population in populations.items()
        ]
    )
    return (
        f"| {name} | {rotation.mean():,.0f} | {earned.mean():,.0f} | {optimum.mean():,.0f} "
        f"| {np.mean(earned / rotation):.2f} | {np.mean(earned / optimum):.1%} "
        f"| {fill_rates.min():.1%} |"
    )


def main(study: str, first_seed: str = "1000", seed_count: str = "3", *paths: str) -> None:
    seeds = range(int(first_seed), int(first_seed) + int(seed_count))
    if study == "delivery":
        for seed in seeds:
            for policy in "thompson", "auto":
                print(measure_delivery(seed, policy), flush=True)
        return
    for path in paths:
        populations = dict.fromkeys(seeds, Population.from_file(path))
        print(measure_clicks(Path(path).name.partition(".")[0], populations), flush=True)
    for family in () if paths else FAMILIES:
        populations = {seed: generate_population(family, seed) for seed in seeds}
        print(measure_clicks(family, populations), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
