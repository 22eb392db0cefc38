"""The `auto` policy. docs/reference/auto.md states its model."""

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import BoolArray, FloatArray
from adbandit.policies.auto import delay, drift, exploration, lift, prior, segments
from adbandit.policies.auto.feature_model import FeatureModel
from adbandit.policies.auto.gamma import EPSILON, sum_over_ads
from adbandit.policies.auto.state import State, copy_state, is_compatible
from adbandit.policies.base import Counts, LiftEstimate, Memory
from adbandit.policies.context import ContextModel, ContextPolicy

INITIAL_FIT_STEPS = 5
# Absorbing counts is most of the cost of a refresh, so it is deferred while few are new.
DEFERRED_FRACTION = 0.005
MAX_DEFERRED_IMPRESSIONS = 100  # per segment
CLICK_WEIGHT = 10  # impressions


class Auto(ContextPolicy):
    """Most traffic to the ads with the highest upper confidence bound on value × CTR."""

    name = "auto"
    description = "Learns each ad's CTR, the shared level and their drift, with nothing to tune."
    may_lag = True
    is_vectorized = True

    def remember(self, counts: Counts, now: float) -> Memory:
        state = copy_state(counts)
        if not state.shape.all():
            _initialize_state(state, counts, now)
        _absorb_counts(state, counts, now)
        _update_posterior(state, counts)
        return state.memory

    def probabilities(self, counts: Counts, eligible: BoolArray, rng: Generator) -> FloatArray:
        state = self._get_state(counts)
        if eligible.ndim > counts.impressions.ndim:
            return exploration.normalize_weights(_compute_batch_weights(state, eligible), eligible)
        highest = np.maximum.reduce(state.index * eligible, axis=-1, keepdims=True)
        weights = exploration.compute_weights(
            highest - state.index, state.inverse_deviation, state.z_score
        )
        return exploration.normalize_weights(state.average_regimes(weights), eligible)

    def describe(self, counts: Counts) -> dict[str, FloatArray]:
        state = self._get_state(counts)
        return {
            "estimate": state.average_regimes(state.rate),
            "index": state.average_regimes(state.index) ** 3,
        }

    def estimate_lift(self, counts: Counts) -> LiftEstimate | None:
        state = self._get_state(counts)
        if not state.seen_reward.any():
            return None
        return lift.estimate_lift(state, counts.value)

    def make_context_model(self) -> ContextModel:
        return FeatureModel(self)

    def _get_state(self, counts: Counts) -> State:
        if counts.memory is not None and is_compatible(counts.memory):
            state = State(counts.memory)
            if state.shape.all():  # else an ad was added after the last refresh
                return state
        return State(self.remember(counts, 0))


def _initialize_state(state: State, counts: Counts, now: float) -> None:
    """Give new ads a posterior. A new segment or placement starts from its counts so far."""
    is_new = state.regime_weights[0] == 0
    if is_new.any():
        impressions, reward = is_new * counts.impressions, is_new * counts.reward
        has_reward = sum_over_ads(reward) > 0
        state.seen_impressions += impressions
        state.seen_reward += reward
        state.age += sum_over_ads(reward)
        state.pending_impressions += impressions * ~has_reward
        _add_observations(state, counts, reward, impressions * has_reward)
        state.time += is_new * now
        state.regime_weights += np.multiply.outer(drift.INITIAL_REGIME_WEIGHTS, is_new)
    for _ in range(INITIAL_FIT_STEPS if (is_new & (state.age > 0)).any() else 1):
        _update_posterior(state, counts)


def _absorb_counts(state: State, counts: Counts, now: float) -> None:
    # A state from another worker may be ahead of these counts and of this clock.
    impressions = np.maximum(counts.impressions - state.seen_impressions, 0)
    reward = np.maximum(counts.reward - state.seen_reward, 0)
    seen_total = state.seen_impressions.sum()
    threshold = min(DEFERRED_FRACTION * seen_total, MAX_DEFERRED_IMPRESSIONS * state.time.size)
    if impressions.sum() + CLICK_WEIGHT * reward.sum() < threshold:
        return
    elapsed_s = np.maximum(now - state.time, 0)
    state.seen_impressions += impressions
    state.time += elapsed_s
    state.traffic_age_s += elapsed_s * (sum_over_ads(state.seen_impressions) > 0)

    total_reward, clicks = sum_over_ads(reward), sum_over_ads(counts.clicks)
    observed_delay_s = delay.estimate_mean_delay(sum_over_ads(counts.log_delay), clicks)
    delay_s = delay.correct_delay(observed_delay_s, state.held_s, state.traffic_age_s)
    state.held_s += elapsed_s
    is_timed_out = (state.held_s >= delay.RELEASE_TIMEOUT_DELAYS * observed_delay_s) & (clicks > 0)
    is_due = (total_reward > 0) | is_timed_out
    released = delay.release_impressions(
        state.pending_impressions, impressions, elapsed_s, state.held_s, delay_s, is_due
    )
    if is_due.any():
        pending_ratio = delay_s / (state.held_s + delay.CLOCK_RESOLUTION_S)
        exposure = drift.apply_drift(state, reward, released, pending_ratio)
        _add_observations(state, counts, reward, exposure)
        state.seen_reward += reward
        state.age += total_reward * counts.live
        state.held_s *= ~is_due


def _add_observations(
    state: State, counts: Counts, reward: FloatArray, exposure: FloatArray
) -> None:
    state.reward += reward
    state.statistics[1:3] += exposure
    in_rotation = counts.live * np.minimum(state.seen_impressions, 1)
    rotation_share = in_rotation / (sum_over_ads(in_rotation) + EPSILON)
    state.rotation_exposure += rotation_share * sum_over_ads(exposure)


def _update_posterior(state: State, counts: Counts) -> None:
    # Until the first click every impression is pending, and they are the only evidence.
    has_no_reward = sum_over_ads(state.seen_reward) == 0
    reward, age = state.reward, state.age
    exposure = state.exposure + has_no_reward * state.pending_impressions
    if age.ndim > 1 and age.shape[-2] > 1:
        extra_reward, extra_exposure, extra_age = segments.borrow_from_segments(
            state, state.average_regimes(reward), state.average_regimes(exposure)
        )
        reward, exposure = reward + extra_reward, exposure + extra_exposure
        age = age + extra_age
    if (warm_start := prior.compute_warm_start(counts, age)) is not None:
        reward, exposure = reward + warm_start[0], exposure + warm_start[1]

    relative_value = prior.compute_relative_value(counts.value)
    state.prior_mean[...], state.prior_variance[...] = prior.fit_prior(
        state.average_regimes(reward),
        state.average_regimes(exposure) / relative_value,
        state.prior_mean,
        state.prior_variance,
    )
    prior_shape = 1 / (state.prior_variance + prior.MIN_VARIANCE)
    prior_exposure = prior_shape * np.maximum(relative_value / state.prior_mean, 1)
    np.add(reward, prior_shape, out=state.shape)
    np.minimum(state.shape / (exposure + prior_exposure), 1, out=state.rate)
    # Pending impressions will soon narrow the posterior, so they already reduce exploration.
    future_shape = state.shape + state.pending_impressions * state.rate
    state.index[...], state.inverse_deviation[...], state.z_score[...] = exploration.compute_index(
        state.rate, future_shape, counts.value, exploration.compute_horizon(age, counts.ad_count)
    )


def _compute_batch_weights(state: State, eligible: BoolArray) -> FloatArray:
    """Weights for `eligible` shaped (requests, ads), computed once for each pair of leaders."""
    index, ad_count = state.index[:, None], eligible.shape[-1]
    leaders = (index * eligible).argmax(axis=-1)
    pairs, pair_indices = np.unique(leaders[0] * ad_count + leaders[1], return_inverse=True)
    highest = state.index[[[0], [1]], np.divmod(pairs, ad_count)]
    weights = exploration.compute_weights(
        highest[..., None] - index, state.inverse_deviation[:, None], state.z_score[:, None]
    )
    return state.average_regimes(weights)[pair_indices]
