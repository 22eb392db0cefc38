"""Simulated traffic: impressions drawn from a policy, and immediate or delayed clicks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import FloatArray, IntArray
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.offline.simulate.click_queue import ClickQueue
from adbandit.offline.simulate.scenario import Scenario, StationaryInterval
from adbandit.policies.base import LAG_PARTS, LAG_ROUNDS, LAG_S, MIN_LAG_ROUNDS, Policy

LOOKAHEAD_REFRESHES = 50


class TrafficBatch(NamedTuple):
    """Impression and click counts for distinct cells, not yet visible to the policy."""

    cell_indices: IntArray
    impressions: IntArray | int
    clicks: IntArray
    impression_times: FloatArray | None  # one for each click; None if clicks are immediate


class SimulationEnvironment:
    """The traffic of `run_count` parallel runs. It reaches the counts only at a refresh."""

    def __init__(self, scenario: Scenario, policy: Policy, run_count: int, rng: Generator) -> None:
        self._scenario, self._rng = scenario, rng
        self._run_indices = np.arange(run_count)
        self._segment_shares = scenario.segment_shares[:, None]
        self._pending_batches: list[TrafficBatch] = []
        self._click_queue = ClickQueue()
        self.interval = next(scenario.iterate_intervals())
        segment_count = len(self._segment_shares)
        self.bandits = BanditBatch(policy, run_count, self.interval.live, rng, segment_count)
        self.regrets = np.zeros(run_count)

    def run_rounds(self, checkpoints: list[int]) -> Iterator[int]:
        """Run every round, and yield the index of each checkpoint when it is reached."""
        next_refresh = checkpoint_index = 0
        for interval in self._scenario.iterate_intervals():
            self._enter_interval(interval)
            start = interval.start
            while start < interval.stop:
                if start == next_refresh:
                    self._flush_traffic(interval.get_time(start))
                    self.bandits.refresh_policy(interval.get_time(start))
                    if start == checkpoints[checkpoint_index]:
                        yield checkpoint_index
                        checkpoint_index += 1
                    next_refresh = min(
                        start + self._compute_refresh_rounds(start), checkpoints[checkpoint_index]
                    )
                stop = min(next_refresh, interval.stop)
                self._generate_traffic(start, stop - start)
                start = stop
        self._flush_traffic(interval.get_time(interval.stop))
        yield checkpoint_index

    def sum_impressions(self) -> FloatArray:
        """Each ad's impressions over all runs and segments."""
        impressions: FloatArray = self.bandits.counts.impressions.sum(axis=(0, 1))
        return impressions

    def _compute_refresh_rounds(self, completed_rounds: int) -> int:
        """The rounds until the next refresh. A stateful policy skips refreshes, as on a worker."""
        refresh = self._scenario.refresh
        if self.bandits.counts.memory is None:
            return refresh
        growth_rounds = min(max(completed_rounds / LAG_PARTS, MIN_LAG_ROUNDS), LAG_ROUNDS)
        worker_rounds = min(LAG_S / self.interval.seconds_per_round, growth_rounds)
        return refresh * max(1, int(worker_rounds / refresh))

    def _enter_interval(self, interval: StationaryInterval) -> None:
        self.interval = interval
        self.bandits.set_live(interval.live)
        self.bandits.counts.value = interval.value
        mean_reward = interval.ctr * interval.value * np.mean(self._scenario.reward_range)
        best_reward = mean_reward[:, interval.live].max(axis=1, keepdims=True)
        self._gaps = (best_reward - mean_reward).ravel()
        self._ctr = interval.ctr.ravel()

    def _generate_traffic(self, start: int, round_count: int) -> None:
        """Draw `round_count` rounds of every run from the current counts."""
        run_count = len(self._run_indices)
        impressions: IntArray | int
        if round_count == 1 and len(self._segment_shares) == 1:
            ads, impressions = self.bandits.pick_ads()[:, 0], 1
            cell_indices = self.bandits.get_cell_indices(self._run_indices, ads)
            clicks = (self._rng.random(run_count) < self._ctr[ads]).astype(np.intp)
            self.regrets += self._gaps[ads]
        else:
            probabilities = self.bandits.compute_probabilities() * self._segment_shares
            draws = self._rng.multinomial(round_count, probabilities.reshape(run_count, -1))
            runs, columns = (draws > 0).nonzero()
            segments, ads = np.divmod(columns, len(self.interval.live))
            cell_indices = self.bandits.get_cell_indices(runs, ads, segments)
            impressions = draws[runs, columns]
            clicks = self._rng.binomial(impressions, self._ctr[columns])
            self.regrets += np.bincount(runs, impressions * self._gaps[columns], run_count)
        impression_times = None
        if self._scenario.has_delayed_clicks:
            offsets = self._rng.integers(round_count, size=clicks.sum())
            offsets_s = offsets * self.interval.seconds_per_round
            impression_times = self.interval.get_time(start) + offsets_s
        batch = TrafficBatch(cell_indices, impressions, clicks, impression_times)
        self._pending_batches.append(batch)

    def _flush_traffic(self, now: float) -> None:
        """Record every impression so far, and the clicks that are reported by `now`."""
        for batch in self._pending_batches:
            explored = self.bandits.record_impressions(batch.cell_indices, batch.impressions)
            flags = None if explored is None else self._draw_exploration_flags(batch, explored)
            cell_indices = batch.cell_indices.repeat(batch.clicks)
            if batch.impression_times is None:
                rewards = self._draw_rewards(len(cell_indices))
                self.bandits.record_rewards(cell_indices, rewards, flags)
            else:
                report_times = self._draw_report_times(batch.impression_times)
                delays = report_times - batch.impression_times
                flags = np.zeros(len(delays)) if flags is None else flags
                self._click_queue.push_clicks(np.stack((report_times, cell_indices, flags, delays)))
        self._pending_batches.clear()
        if self._scenario.has_delayed_clicks:
            refresh_s = self._scenario.refresh * self.interval.seconds_per_round
            due_clicks = self._click_queue.pop_due_clicks(now, LOOKAHEAD_REFRESHES * refresh_s)
            _, due_cells, flags, delays = due_clicks
            rewards = self._draw_rewards(len(due_cells))
            self.bandits.record_rewards(due_cells.astype(np.intp), rewards, flags, delays)

    def _draw_exploration_flags(self, batch: TrafficBatch, explored: FloatArray) -> FloatArray:
        """For each click, 1 if its impression belongs to the exploration phase, else 0."""
        explored_clicks = np.where(explored == batch.impressions, batch.clicks, 0)
        if (is_mixed := (explored > 0) & (explored < batch.impressions)).any():
            explored_count = explored[is_mixed].astype(np.intp)
            other_count = np.asarray(batch.impressions)[is_mixed] - explored_count
            explored_clicks[is_mixed] = self._rng.hypergeometric(
                explored_count, other_count, batch.clicks[is_mixed]
            )
        repeats = np.stack((explored_clicks, batch.clicks - explored_clicks), axis=1).ravel()
        return np.tile([1.0, 0.0], len(batch.clicks)).repeat(repeats)

    def _draw_rewards(self, click_count: int) -> FloatArray | float:
        low, high = self._scenario.reward_range
        return high if low == high else self._rng.uniform(low, high, click_count)

    def _draw_report_times(self, impression_times: FloatArray) -> FloatArray:
        mean_s, sigma = self._scenario.click_delay_s, self._scenario.click_delay_sigma
        if mean_s and sigma:
            log_mean = np.log(mean_s) - sigma**2 / 2
            times = impression_times + self._rng.lognormal(log_mean, sigma, len(impression_times))
        else:
            times = impression_times + self._rng.exponential(mean_s, len(impression_times))
        if batch_s := self._scenario.click_batch_s:
            times = (np.floor(times / batch_s) + 1) * batch_s
        return times
