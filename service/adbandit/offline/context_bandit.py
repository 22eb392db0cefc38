"""One in-memory placement whose requests have contexts, for simulation and replay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from adbandit.domain.array_types import BoolArray, FloatArray, IntArray
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.policies.base import Counts, Exploration, Memory, Policy
from adbandit.policies.context import ContextModel, ContextPolicy, Observations
from adbandit.policies.vocabulary import Context, TokenArray, TokenNames, tokenize_contexts


class RequestBatch(NamedTuple):
    """Requests, one row each."""

    contexts: NDArray[np.object_]  # of Context
    tokens: TokenArray
    token_names: TokenNames
    segments: IntArray  # 0 for no segment

    @classmethod
    def from_contexts(cls, contexts: Sequence[Context], segments: IntArray | None = None) -> Self:
        segments = np.zeros(len(contexts), np.intp) if segments is None else segments
        return cls(np.fromiter(contexts, object), *tokenize_contexts(contexts), segments)

    def select_rows(self, rows: IntArray | BoolArray | slice) -> Self:
        return self._replace(
            contexts=self.contexts[rows], tokens=self.tokens[rows], segments=self.segments[rows]
        )


class ContextBandit(BanditBatch):
    """Runs any policy as a worker does: with a context model if it has one and there are features.

    Call `refresh_policy`, `compute_request_probabilities`, `record_decisions`, `record_clicks`.
    """

    def __init__(
        self,
        policy: Policy,
        features: Sequence[str],
        ad_ids: Sequence[str],
        rng: Generator,
        segment_count: int = 1,
    ) -> None:
        super().__init__(policy, 1, np.ones(len(ad_ids), np.bool_), rng, segment_count)
        self._features, self.counts.ad_ids = features, tuple(ad_ids)
        self.model: ContextModel | None = None
        if features and isinstance(policy, ContextPolicy):
            self.model = policy.make_context_model()
            self.model.configure(features, range(len(ad_ids)))

    def refresh_policy(self, now: float) -> None:
        if self.model is None:
            super().refresh_policy(now)
        elif self.model.is_refresh_due(now):
            self.model.refresh(self.get_counts(), now)

    def get_counts(self, segment: int | slice = slice(None)) -> Counts:
        """Return views of the counts, shaped (ads,) for a segment and otherwise (segments, ads)."""
        counts, index = self.counts, (0, segment)
        exploration, memory = counts.exploration, counts.memory
        if exploration:
            pulls, impressions, reward, order = exploration
            exploration = Exploration(pulls, impressions[index], reward[index], order[0, 0])
        if memory:
            memory = Memory(memory.per_ad[:, *index], memory.overall[:, *index])
        return replace(
            counts,
            impressions=counts.impressions[index],
            reward=counts.reward[index],
            clicks=counts.clicks[index],
            log_delay=counts.log_delay[index],
            rounds=np.asarray(counts.rounds)[index],
            exploration=exploration,
            memory=memory,
        )

    def compute_request_probabilities(
        self, requests: RequestBatch, eligible: BoolArray
    ) -> FloatArray:
        """Return probabilities shaped (rows, ads). `eligible` is shaped (rows, ads) or (ads,)."""
        if self.model:
            return self.model.compute_probabilities(
                requests.tokens, requests.segments, eligible, self.get_counts()
            )
        probabilities = np.empty((len(requests.segments), len(self.counts.ad_ids)))
        for segment in np.unique(requests.segments).tolist():
            counts, rows = self.get_counts(segment), (requests.segments == segment).nonzero()[0]
            if self.policy.uses_context:
                masks = np.broadcast_to(eligible, probabilities.shape)
                for row in rows:
                    context = requests.contexts[row]
                    counts.context = {name: tuple(context.get(name, ())) for name in self._features}
                    probabilities[row] = self.policy.probabilities(counts, masks[row], self._rng)
            elif eligible.ndim == 1:
                probabilities[rows] = self.policy.probabilities(counts, eligible, self._rng)
            elif self.policy.is_vectorized:
                probabilities[rows] = self.policy.probabilities(counts, eligible[rows], self._rng)
            else:
                masks, inverse = np.unique(eligible[rows], axis=0, return_inverse=True)
                distinct = [self.policy.probabilities(counts, mask, self._rng) for mask in masks]
                probabilities[rows] = np.array(distinct)[inverse]
        return probabilities

    def record_decisions(self, requests: RequestBatch, ads: IntArray) -> BoolArray:
        """Count one impression for each row. Return which belong to the exploration phase."""
        self._observe(requests, ads, np.ones(len(ads)), np.zeros(len(ads)))
        cells = self.get_cell_indices(0, ads, requests.segments)
        distinct, impressions = np.unique(cells, return_counts=True)
        explored = self.record_impressions(distinct, impressions)
        is_exploration = np.zeros(len(ads), np.bool_)
        if explored is not None:
            # The first rows of each cell complete its exploration phase.
            limits = impressions.cumsum() - impressions + explored
            is_exploration[cells.argsort(kind="stable")] = np.arange(len(ads)) < limits.repeat(
                impressions
            )
        return is_exploration

    def record_clicks(
        self,
        requests: RequestBatch,
        ads: IntArray,
        rewards: FloatArray | float,
        is_exploration: FloatArray | BoolArray | None = None,
        delays: FloatArray | None = None,
    ) -> None:
        """Count one click for each row, `delays` seconds after its impression."""
        self._observe(requests, ads, np.zeros(len(ads)), np.zeros(len(ads)) + rewards)
        cells = self.get_cell_indices(0, ads, requests.segments)
        self.record_rewards(cells, rewards, is_exploration, delays)

    def _observe(
        self, requests: RequestBatch, ads: IntArray, impressions: FloatArray, rewards: FloatArray
    ) -> None:
        if self.model and len(ads):
            _, tokens, token_names, segments = requests
            self.model.observe(
                Observations(tokens, ads, segments, impressions, rewards, token_names)
            )
