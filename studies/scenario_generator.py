"""Seeded random scenarios, whose properties are drawn independently of each other."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import FloatArray
from adbandit.offline.simulate.scenario import Scenario

TUNING_SEEDS = range(1000)
REPORTING_SEEDS = range(2_000_000, 2_001_000)

REFRESH_COUNT = 1000
MAX_HOURS = 4380  # half a year; the simulator takes one step for each hour of a daily cycle
MAX_BASE_CTR = 0.5
DRIFT_STEP_COUNT = 20
AD_DYNAMICS = {"fixed": 0.55, "random walk": 0.1, "fatigue": 0.1, "jumps": 0.1, "flights": 0.15}

type Fields = dict[str, Any]


def generate_scenario(seed: int) -> tuple[Scenario, list[str]]:
    """The scenario of `seed`, and labels for its properties. The first is its `AD_DYNAMICS`."""
    rng = np.random.default_rng(seed)
    ad_count = round(2 * 500 ** (rng.random() ** 1.5))
    rounds = round(draw_log_uniform(rng, 1e4, 1e7))
    rounds_per_hour = draw_log_uniform(rng, max(50, rounds / MAX_HOURS), 1e5)
    median_ctr, spread = draw_log_uniform(rng, 5e-4, 0.2), draw_log_uniform(rng, 0.1, 0.8)
    # Student's t with few degrees of freedom gives outliers; with many it is close to normal.
    effects = spread * rng.standard_t(rng.choice([4, 100]), 4 * ad_count).clip(-5, 5)
    ctr_pool = np.minimum(median_ctr * np.exp(effects), MAX_BASE_CTR)
    dynamics = str(rng.choice(list(AD_DYNAMICS), p=list(AD_DYNAMICS.values())))
    fields: Fields = {
        "rounds": rounds,
        "refresh": rounds // REFRESH_COUNT,
        "rounds_per_hour": rounds_per_hour,
        "ctr": ctr_pool[:ad_count].tolist(),
        "change": list(generate_ad_changes(rng, dynamics, ctr_pool, ad_count, rounds)),
    }
    labels = [dynamics]
    if rng.random() < 0.5:
        labels.append("cycle")
        fields |= draw_cycle(rng)
    log_level = np.zeros(100)  # for each hundredth of the run
    if rng.random() < 0.35:
        labels.append("wandering level")
        log_level += draw_wandering_level(rng, len(log_level))
    if rng.random() < 0.15:
        labels.append("bot wave")
        start = rng.integers(len(log_level))
        log_level[start : start + rng.integers(1, 15)] += np.log(rng.uniform(0.1, 0.6))
    if rng.random() < 0.4:
        labels.append("delay")
        fields |= draw_delay(rng, duration_s=3600 * rounds / rounds_per_hour)
    if rng.random() < 0.15:
        labels.append("values")
        fields["value"] = rng.lognormal(0, 0.5, ad_count).tolist()

    max_ctr = max(fields["ctr"] + [change.get("ctr", 0) for change in fields["change"]])
    max_factor = 0.95 / (max_ctr * max(fields.get("hourly", [1])) * max(fields.get("daily", [1])))
    factors = np.minimum(np.exp(log_level), max_factor)
    for index in np.flatnonzero(np.diff(factors, prepend=1)).tolist():
        at = index * rounds // len(factors)
        fields["change"].append({"at": at, "factor": float(factors[index])})
    return Scenario.from_fields(fields), labels


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_cycle(rng: Generator) -> Fields:
    """An hourly profile of four random harmonics, and independent factors for the weekdays."""
    harmonics = np.arange(1, 5)[:, None]
    phases = 2 * np.pi * (harmonics * np.arange(24) / 24 + rng.random((4, 1)))
    profile = (rng.normal(size=(4, 1)) / harmonics * np.sin(phases)).sum(axis=0)
    hourly = np.exp(rng.uniform(0.1, 0.5) * profile / profile.std())
    daily = rng.lognormal(0, rng.uniform(0, 0.3), 7)
    return {"hourly": hourly.tolist(), "daily": daily.tolist()}


def draw_wandering_level(rng: Generator, step_count: int) -> FloatArray:
    """An AR(1) path of the log level, from nearly white noise to nearly a random walk."""
    correlation = 1 - draw_log_uniform(rng, 0.005, 0.5)
    path = rng.normal(size=step_count)
    for index in range(1, step_count):
        path[index] += correlation * path[index - 1]
    return path * (rng.uniform(0.1, 0.5) / float(path.std()))


def draw_delay(rng: Generator, duration_s: float) -> Fields:
    """Exponential, nearly fixed, heavy-tailed or batched, and at most a tenth of the run."""
    delay_s = min(draw_log_uniform(rng, 30, 6 * 3600), duration_s / 10)
    shapes: list[Fields] = [
        {"click_delay_s": delay_s},
        {"click_delay_s": delay_s, "click_delay_sigma": 0.1},
        {"click_delay_s": delay_s, "click_delay_sigma": 2.0},
        {"click_batch_s": delay_s},
    ]
    return shapes[rng.integers(len(shapes))]


def generate_ad_changes(
    rng: Generator, dynamics: str, ctr_pool: FloatArray, ad_count: int, rounds: int
) -> Iterator[Fields]:
    """The first `ad_count` entries of `ctr_pool` are the initial ads, and the rest are new ads."""
    ctr = ctr_pool[:ad_count]
    if dynamics == "flights":
        replacement_count = max(1, round(ad_count * rng.uniform(0.5, 3)))
        for index in range(replacement_count):
            at = (1 + index * 50 // replacement_count) * rounds // 52
            yield {"at": at, "ad": ad_count + index, "ctr": float(ctr_pool[ad_count + index])}
            yield {"at": at, "ad": index, "removed": True}
        return
    steps = np.zeros((DRIFT_STEP_COUNT, ad_count))  # changes of log CTR
    if dynamics == "random walk":
        steps = rng.normal(0, rng.uniform(0.1, 0.7) / DRIFT_STEP_COUNT**0.5, steps.shape)
    elif dynamics == "fatigue":
        top_ads = np.argsort(-ctr)[: rng.integers(1, 4)]
        steps[:, top_ads] = -rng.uniform(0.2, 1.2, len(top_ads)) / DRIFT_STEP_COUNT
    elif dynamics == "jumps":
        for step in rng.integers(2, DRIFT_STEP_COUNT - 2, rng.integers(1, 4)):
            log_ctr = np.log(ctr) + steps[: step + 1].sum(axis=0)
            if rng.random() < 0.5:
                steps[step, log_ctr.argmax()] -= rng.uniform(0.3, 1)
            else:
                ad = rng.integers(ad_count)
                steps[step, ad] += log_ctr.max() - log_ctr[ad] + rng.uniform(0.1, 0.5)
    paths = np.minimum(ctr * np.exp(steps.cumsum(axis=0)), MAX_BASE_CTR)
    for step, ad in np.argwhere(steps).tolist():
        yield {"at": step * rounds // DRIFT_STEP_COUNT, "ad": ad, "ctr": float(paths[step, ad])}
