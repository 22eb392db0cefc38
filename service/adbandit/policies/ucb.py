"""Upper confidence bounds from Hoeffding's inequality."""

from typing import Self

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.base import Counts, Delta, Horizon
from adbandit.policies.index import IndexPolicy


class Ucb(IndexPolicy):
    """The index is mean + sqrt(ln(K·T/δ) / n), and infinite for an ad with no impressions."""

    name = "ucb"
    description = "UCB: serves the ad with the highest Hoeffding upper confidence bound."
    horizon: Horizon | None = None
    delta: Delta = 0.05

    def index(
        self, impressions: FloatArray, reward: FloatArray, rounds: FloatArray | float, ad_count: int
    ) -> FloatArray:
        sample_size = np.maximum(impressions, 1.0)
        log_term = np.log(ad_count * (self.horizon or rounds + 1) / self.delta)
        return np.where(
            impressions > 0, reward / sample_size + np.sqrt(log_term / sample_size), np.inf
        )

    def with_horizon(self, rounds: int) -> Self:
        return self.model_copy(update={"horizon": self.horizon or rounds})

    def describe(self, counts: Counts) -> dict[str, FloatArray]:
        no_reward = np.zeros_like(counts.reward)
        bonus = self.index(counts.impressions, no_reward, counts.rounds, counts.ad_count)
        return super().describe(counts) | {"bonus": bonus}
