"""Explore-then-Commit, and `greedy`, its special case with one pull."""

import math
from typing import Self

import numpy as np
from numpy.random import Generator
from pydantic import model_validator

from adbandit.domain.array_types import BoolArray, FloatArray, IntArray
from adbandit.errors import InvalidInputError
from adbandit.policies.base import (
    Counts,
    Delta,
    ExplorationStatus,
    Horizon,
    Policy,
    build_argmax_distribution,
)
from adbandit.policies.index import select_top_for_each_row, select_top_sequentially


class ExploreThenCommitBase(Policy):
    """Serves every ad N times in round robin, then always the best mean of those N pulls."""

    is_vectorized = True

    def probabilities(self, counts: Counts, eligible: BoolArray, rng: Generator) -> FloatArray:
        assert counts.exploration
        pulls, explored, _, _ = counts.exploration
        is_exploring = (eligible & (explored < pulls)).any(axis=-1, keepdims=True)
        scores = np.where(is_exploring, -explored, _compute_commit_scores(counts, eligible))
        return build_argmax_distribution(scores, eligible)

    def draw(
        self, counts: Counts, eligible: BoolArray, size: int, rng: Generator
    ) -> tuple[IntArray, FloatArray]:
        assert counts.exploration
        pulls, explored, _, _ = counts.exploration

        def count_remaining_pulls(ads: IntArray, extra_pulls: FloatArray | float) -> FloatArray:
            return pulls - explored[ads] - extra_pulls

        ads = np.full(size, _compute_commit_scores(counts, eligible).argmax(axis=-1))
        probabilities = np.ones(size)
        is_unfinished = eligible & (explored < pulls)
        if not is_unfinished.any():
            return ads, probabilities
        if eligible.ndim == 2:

            def score_ads(some_ads: IntArray, extra_pulls: FloatArray | float) -> FloatArray:
                remaining = count_remaining_pulls(some_ads, extra_pulls)
                return np.where(remaining > 0, remaining, -1.0 - commit_ranks[some_ads])

            commit_ranks = _rank_for_commit(counts)
            return select_top_for_each_row(score_ads, eligible, rng)
        unfinished = is_unfinished.nonzero()[0]
        count = int(min(size, count_remaining_pulls(unfinished, 0.0).sum()))
        ads[:count], probabilities[:count] = select_top_sequentially(
            count_remaining_pulls, unfinished, count, rng
        )
        return ads, probabilities

    def get_exploration_status(self, counts: Counts, eligible: BoolArray) -> ExplorationStatus:
        assert counts.exploration
        pulls, explored, _, _ = counts.exploration
        if eligible.any() and (explored[eligible] >= pulls).all():
            return ExplorationStatus(pulls, int(_compute_commit_scores(counts, eligible).argmax()))
        return ExplorationStatus(pulls, None)

    def describe(self, counts: Counts) -> dict[str, FloatArray]:
        assert counts.exploration
        return {"explored": counts.exploration.impressions.astype(int)}


def _compute_commit_scores(counts: Counts, eligible: BoolArray) -> FloatArray:
    """Return scores whose unique maximum is the eligible ad to commit to."""
    assert counts.exploration
    earned = np.where(eligible, counts.exploration.reward * counts.value, -1.0)
    return np.where(earned == earned.max(axis=-1, keepdims=True), counts.exploration.order, -1)


def _rank_for_commit(counts: Counts) -> IntArray:
    """Return each ad's rank in the order of `_compute_commit_scores`, where 0 is best."""
    assert counts.exploration
    earned = counts.exploration.reward * counts.value
    return np.lexsort((-counts.exploration.order, -earned)).argsort()


class ExploreThenCommit(ExploreThenCommitBase):
    name = "etc"
    description = "Explore-then-Commit: serves every ad a fixed number of times, then the best."
    pulls: Horizon | None = None
    horizon: Horizon | None = None
    delta: Delta | None = None

    @model_validator(mode="after")
    def _validate_exclusive_settings(self) -> Self:
        if self.pulls and (self.horizon or self.delta):
            raise ValueError("pulls sets N itself, so leave out horizon and delta")
        return self

    def exploration_pulls(self, ad_count: int) -> int:
        if self.pulls:
            return self.pulls
        if not self.horizon:
            raise InvalidInputError("policy etc needs pulls or horizon, such as pulls = 500")
        base = self.horizon / ad_count
        if self.delta:
            base *= math.sqrt(math.log(ad_count / self.delta)) / 2
        pulls = math.ceil(round(base ** (2 / 3), 9))  # an exact power must not round up
        return max(1, min(pulls, self.horizon // ad_count))

    def with_horizon(self, rounds: int) -> Self:
        return self if self.pulls else self.model_copy(update={"horizon": self.horizon or rounds})


class Greedy(ExploreThenCommitBase):
    name = "greedy"
    description = "Serves every ad once, then always the best. A baseline that often locks in."

    def exploration_pulls(self, ad_count: int) -> int:
        return 1
