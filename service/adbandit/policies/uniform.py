"""The uniform policy."""

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.policies.base import Counts, Policy, build_uniform_distribution


class Uniform(Policy):
    name = "uniform"
    description = "Splits traffic evenly, as in an A/B test."
    is_vectorized = True

    def probabilities(self, counts: Counts, eligible: BoolArray, rng: Generator) -> FloatArray:
        shape = np.broadcast_shapes(eligible.shape, counts.impressions.shape)
        return np.broadcast_to(build_uniform_distribution(eligible), shape)
