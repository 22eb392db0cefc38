"""Bookkeeping for a policy's exploration phase, in which every ad gets exactly `pulls` impressions.

This is all that serving knows of Explore-then-Commit.
"""

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.policies import Exploration


def get_remaining_pulls(exploration: Exploration) -> FloatArray:
    """Return each ad's remaining pulls, or infinity once it has none and so is not limited."""
    remaining = exploration.pulls - exploration.impressions
    return np.where(remaining > 0, remaining, np.inf)


def mark_exploring_decisions(exploration: Exploration, columns: list[int]) -> list[bool]:
    """Return, for consecutive decisions, whether each is among its ad's first `pulls`."""
    counts = dict(zip(columns, exploration.impressions[columns].tolist(), strict=True))
    flags = []
    for column in columns:
        flags.append(counts[column] < exploration.pulls)
        counts[column] += 1
    return flags


def add_exploration_impressions(exploration: Exploration, impressions: FloatArray) -> Exploration:
    total = np.minimum(exploration.impressions + impressions, exploration.pulls)
    return exploration._replace(impressions=total)
