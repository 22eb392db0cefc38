"""Random visitor contexts, and targeting rules over them."""

import random
from itertools import cycle

CARDINALITIES = 30, 3, 20, 8, 24


class ContextGenerator:
    def __init__(self, feature_count: int) -> None:
        self._rng = random.Random(1)
        self.features = [f"feature{index}" for index in range(feature_count)]
        self._values = {
            feature: [f"value{index}" for index in range(cardinality)]
            for feature, cardinality in zip(self.features, cycle(CARDINALITIES), strict=False)
        }

    def draw_request_fields(self, request_count: int) -> list[dict[str, object]]:
        return [
            {"context": {name: self._rng.choice(values) for name, values in self._values.items()}}
            for _ in range(request_count)
        ]

    def draw_targeting(self) -> dict[str, object]:
        """Include two values of one feature, and exclude one value of another."""
        included, excluded = self._rng.sample(self.features, 2)
        return {
            included: self._rng.sample(self._values[included], 2),
            excluded: {"not": self._rng.sample(self._values[excluded], 1)},
        }
