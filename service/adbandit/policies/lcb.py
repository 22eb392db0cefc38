"""Lower confidence bounds on the loss: the same optimism as UCB, in its loss form."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field

from adbandit.domain.array_types import FloatArray
from adbandit.policies.base import Horizon
from adbandit.policies.index import IndexPolicy


class Lcb(IndexPolicy):
    """Minimizes loss − 2·sqrt(ln T / (n + 1)), where loss = 1 − mean, or 0 if n = 0."""

    name = "lcb"
    description = "Serves the ad with the lowest confidence bound on its loss."
    horizon: Annotated[Horizon, Field(ge=2)] | None = None  # at 1 the bonus would vanish

    def index(
        self, impressions: FloatArray, reward: FloatArray, rounds: FloatArray | float, ad_count: int
    ) -> FloatArray:
        # The index is 1 − bound, so that the highest wins and an ad's value can scale it.
        mean = np.where(impressions > 0, reward / np.maximum(impressions, 1.0), 1.0)
        bonus: FloatArray = 2 * np.sqrt(np.log(self.horizon or rounds + 1) / (impressions + 1))
        return mean + bonus

    def with_horizon(self, rounds: int) -> Self:
        return self.model_copy(update={"horizon": self.horizon or max(rounds, 2)})
