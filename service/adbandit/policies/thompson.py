"""Thompson sampling. Probabilities are integrated, so that the log holds true propensities."""

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import BoolArray, FloatArray, IntArray
from adbandit.policies.base import Counts, Policy
from adbandit.policies.beta import compute_probability_of_best, sample_beta


class Thompson(Policy):
    """Serves the ad with the highest value × sample from Beta(1 + reward, 1 + n − reward)."""

    name = "thompson"
    description = "Thompson sampling: serves each ad with its probability of being the best."
    may_lag = True
    is_vectorized = True

    def probabilities(self, counts: Counts, eligible: BoolArray, rng: Generator) -> FloatArray:
        return compute_probability_of_best(*_compute_posterior(counts), counts.value, eligible)

    def pick(self, counts: Counts, eligible: BoolArray, rng: Generator) -> IntArray:
        samples = sample_beta(*_compute_posterior(counts), rng) * counts.value
        ads: IntArray = np.where(eligible, samples, -1.0).argmax(axis=-1)
        return ads

    def describe(self, counts: Counts) -> dict[str, FloatArray]:
        a, b = _compute_posterior(counts)
        return {"estimate": a / (a + b)}


def _compute_posterior(counts: Counts) -> tuple[FloatArray, FloatArray]:
    return 1 + counts.reward, 1 + np.maximum(counts.impressions - counts.reward, 0)
