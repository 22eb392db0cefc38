"""Drives a `ContextModel` as a worker does, with counts that match its observations."""

from collections.abc import Sequence

import numpy as np

from adbandit.policies import Counts
from adbandit.policies.context import ContextPolicy, Observations
from adbandit.policies.vocabulary import Context, find_sources, reindex, tokenize_contexts


def build_counts(ad_count: int) -> Counts:
    impressions, reward, clicks, log_delay = np.zeros((4, 1, ad_count))
    live = np.ones(ad_count, bool)
    rounds = np.zeros((1, 1))
    return Counts(impressions, reward, clicks, log_delay, np.ones(ad_count), live, rounds, ad_count)


class ModelDriver:
    def __init__(self, policy: ContextPolicy, features: Sequence[str], ad_count: int) -> None:
        self.policy = policy
        self.model = self.policy.make_context_model()
        self.counts, self.ad_numbers = build_counts(0), []
        self.now = 0.0
        self.configure(features, range(ad_count))

    def configure(self, features: Sequence[str], ad_numbers: Sequence[int]) -> None:
        sources = find_sources(self.ad_numbers, ad_numbers)
        self.ad_numbers = ad_numbers
        previous, self.counts = self.counts, build_counts(len(ad_numbers))
        for field in ("impressions", "reward", "clicks"):
            getattr(self.counts, field)[:] = reindex(getattr(previous, field), sources)
        self.model.configure(features, ad_numbers)
        self.refresh()

    def observe(self, contexts: Sequence[Context], ads, impressions, rewards, segment=0) -> None:
        tokens, names = tokenize_contexts(contexts)
        ads, segments = np.broadcast_to(ads, len(contexts)), np.full(len(contexts), segment)
        impressions = np.broadcast_to(impressions, len(contexts)).astype(float)
        rewards = np.broadcast_to(rewards, len(contexts)).astype(float)
        self.model.observe(Observations(tokens, ads, segments, impressions, rewards, names))
        np.add.at(self.counts.impressions[0], ads, impressions)
        np.add.at(self.counts.reward[0], ads, rewards)
        np.add.at(self.counts.clicks[0], ads, np.ceil(rewards))

    def refresh(self, elapsed_s: float = 1.0) -> None:
        self.now += elapsed_s
        self.counts.rounds[:] = self.counts.impressions.sum()
        self.model.refresh(self.counts, self.now)

    def compute_probabilities(self, contexts: Sequence[Context], eligible=None, segment=0):
        tokens, segments = tokenize_contexts(contexts)[0], np.full(len(contexts), segment)
        eligible = self.counts.live if eligible is None else eligible
        return self.model.compute_probabilities(tokens, segments, eligible, self.counts)

    def estimate_rates(self, contexts: Sequence[Context]):
        tokens, segments = tokenize_contexts(contexts)[0], np.zeros(len(contexts), int)
        return self.model.estimate_rates(tokens, segments, self.counts)
