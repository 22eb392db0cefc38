"""A custom policy. Load it with `--policy-file`, and select it with `--policy softmax`."""

import numpy as np
from pydantic import Field

from adbandit.policies import Policy


class Softmax(Policy):
    """Weights each ad by its expected value. A higher `sharpness` favours the best ad more."""

    name = "softmax"
    sharpness: float = Field(default=10.0, gt=0, le=100)

    def probabilities(self, counts, eligible, rng):
        scores = counts.value * (counts.reward + 1) / (counts.impressions + 2) * eligible
        weights = np.exp(self.sharpness * scores / scores.max(axis=-1, keepdims=True)) * eligible
        return weights / weights.sum(axis=-1, keepdims=True)
