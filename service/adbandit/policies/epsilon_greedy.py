"""The ε-greedy policy."""

from typing import Annotated, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.policies.base import (
    Counts,
    Horizon,
    Policy,
    build_argmax_distribution,
    build_uniform_distribution,
)


class EpsilonGreedy(Policy):
    """Uniform with probability ε, otherwise the best mean. Ads with no impressions rank first."""

    name = "epsilon-greedy"
    description = "Serves a random ad with probability epsilon, and otherwise the best so far."
    is_vectorized = True
    epsilon: Annotated[float, Field(ge=0, le=1)] | None = None
    horizon: Horizon | None = None

    @model_validator(mode="after")
    def _validate_exclusive_settings(self) -> Self:
        if self.epsilon is not None and self.horizon:
            raise ValueError("give epsilon or horizon, not both")
        return self

    def probabilities(self, counts: Counts, eligible: BoolArray, rng: Generator) -> FloatArray:
        if self.horizon:
            epsilon = min(1.0, float(np.cbrt(counts.ad_count / self.horizon)))
        else:
            epsilon = 0.1 if self.epsilon is None else self.epsilon
        greedy = build_argmax_distribution(self.describe(counts)["index"], eligible)
        return epsilon * build_uniform_distribution(eligible) + (1 - epsilon) * greedy

    def describe(self, counts: Counts) -> dict[str, FloatArray]:
        mean = counts.reward / np.maximum(counts.impressions, 1.0)
        return {"index": np.where(counts.impressions > 0, mean * counts.value, np.inf)}
