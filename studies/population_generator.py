"""Seeded synthetic populations: log CTR = level + ad effects + main effects + interactions."""

from typing import Literal, get_args

import numpy as np

from adbandit.offline.simulate.population import Population

Family = Literal[
    "no-interaction", "one-feature", "matching", "all-features", "crossed", "many-ads", "classes"
]
FAMILIES = get_args(Family)
VISITOR_TYPE_COUNT = 3000


def generate_population(family: Family, seed: int, noise_features: int = 0) -> Population:
    """Draw the sizes and the effects of one population. Noise features have no effect."""
    rng = np.random.default_rng([FAMILIES.index(family), seed])
    ad_count = int(rng.integers(40, 100) if family == "many-ads" else rng.integers(6, 25))
    sizes = [rng.integers(2, 5), rng.integers(8, 16), *rng.integers(3, 25, rng.integers(2, 5))]
    values = [_draw_values(rng, size) for size in sizes]

    log_ctr = rng.normal(0, rng.uniform(0.15, 0.5), ad_count) + np.zeros((VISITOR_TYPE_COUNT, 1))
    for size, indices in zip(sizes, values, strict=True):
        log_ctr += rng.normal(0, rng.uniform(0, 0.3), (size, 1))[indices]
    match family:
        case "one-feature":
            log_ctr += rng.normal(0, rng.uniform(0.4, 0.8), (sizes[1], ad_count))[values[1]]
        case "matching":
            targets = rng.integers(sizes[1], size=ad_count)
            log_ctr += rng.uniform(1, 2) * (values[1][:, None] == targets)
        case "all-features" | "many-ads":
            for size, indices in zip(sizes, values, strict=True):
                log_ctr += rng.normal(0, rng.uniform(0.05, 0.4), (size, ad_count))[indices]
        case "crossed":
            effects = rng.normal(0, rng.uniform(0.4, 0.8), (sizes[0], sizes[1], ad_count))
            log_ctr += effects[values[0], values[1]]
        case "classes":
            # Each visitor belongs to one ad's class, and the features are noisy signs of it.
            classes = rng.choice(ad_count, VISITOR_TYPE_COUNT, p=rng.dirichlet([3] * ad_count))
            log_ctr[:] = np.log(np.bincount(classes, minlength=ad_count) + 1)
            for feature, size in enumerate(sizes):
                likelihoods = rng.dirichlet(rng.dirichlet([2] * size) * 2 * size, ad_count) + 1e-9
                edges = likelihoods.cumsum(axis=1)[classes]
                values[feature] = (edges < rng.random((VISITOR_TYPE_COUNT, 1))).sum(axis=1)
                log_ctr += np.log(likelihoods.T[values[feature]])
            log_ctr -= np.logaddexp.reduce(log_ctr, axis=1, keepdims=True)
    ctr = np.exp(log_ctr)
    ctr = np.minimum(ctr * (rng.uniform(0.008, 0.02) / ctr.mean()), 0.4)

    values += [_draw_values(rng, rng.integers(2, 30)) for _ in range(noise_features)]
    features = [f"feature{index}" for index in range(len(values))]
    contexts = [
        {feature: (str(value),) for feature, value in zip(features, row, strict=True)}
        for row in np.transpose(values).tolist()
    ]
    return Population(features, contexts, np.full(len(ctr), 1 / len(ctr)), ctr)


def _draw_values(rng: np.random.Generator, size: int) -> np.ndarray:
    weights = np.arange(1, size + 1) ** -rng.uniform(0, 1.2)
    return rng.choice(size, VISITOR_TYPE_COUNT, p=weights / weights.sum())
