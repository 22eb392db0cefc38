"""KL-UCB (Garivier and Cappé 2011): confidence bounds that narrow when clicks are rare."""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies.index import IndexPolicy

EPSILON = 1e-12


class KlUcb(IndexPolicy):
    """The index is the highest q with n·KL(mean, q) ≤ ln t, and infinite if n = 0."""

    name = "kl-ucb"
    description = "KL-UCB: an upper confidence bound that stays tight when clicks are rare."

    def index(
        self, impressions: FloatArray, reward: FloatArray, rounds: FloatArray | float, ad_count: int
    ) -> FloatArray:
        sample_size = np.maximum(impressions, 1.0)
        mean = np.minimum(reward / sample_size, 1 - EPSILON)
        complement = 1 - mean
        kl_budget = np.log(rounds + 1 + EPSILON) / sample_size
        target = kl_budget - mean * np.log(mean + 1e-300) - complement * np.log1p(-mean)

        # Newton's method on u = −ln(1 − q), where KL is convex, from the lower of two upper bounds.
        bernstein = (
            mean
            + kl_budget * complement
            + np.sqrt(kl_budget * complement * (kl_budget * complement + 2 * mean))
        )
        u = np.minimum(target / complement, -np.log1p(-np.minimum(bernstein, 1 - EPSILON)))
        for _ in range(3):
            q = -np.expm1(-u)
            u -= (complement * u - mean * np.log(q) - target) * q / np.maximum(q - mean, EPSILON)
        index: FloatArray = np.where(impressions > 0, -np.expm1(-u), np.inf)
        return index
