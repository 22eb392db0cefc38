"""Simulated traffic from a population, in which each request has its visitor's context."""

import numpy as np
from numpy.random import Generator

from adbandit.domain.array_types import FloatArray, IntArray
from adbandit.offline.context_bandit import ContextBandit, RequestBatch
from adbandit.offline.simulate.environment import LOOKAHEAD_REFRESHES, SimulationEnvironment
from adbandit.offline.simulate.population import Population
from adbandit.offline.simulate.scenario import Scenario, StationaryInterval
from adbandit.policies.base import Policy

MAX_BATCH_CELLS = 1 << 17  # requests × ads scored at once


class PopulationEnvironment(SimulationEnvironment):
    """The traffic of one run. A queued click's cell index is visitor type × ads + ad."""

    bandits: ContextBandit

    def __init__(
        self, scenario: Scenario, population: Population, policy: Policy, rng: Generator
    ) -> None:
        super().__init__(scenario, policy, 1, rng)
        ad_ids = [str(ad) for ad in range(scenario.ad_count)]
        self.bandits = ContextBandit(policy, population.features, ad_ids, rng)
        self._visitor_requests = RequestBatch.from_contexts(population.contexts)
        self._cumulative_shares = population.shares.cumsum()
        self._relative_ctr = population.compute_relative_ctr(scenario.ad_count)
        # Visitor types, ads, indices of the clicked rounds, and those rounds' times.
        self._pending_rounds: list[tuple[IntArray, IntArray, IntArray, FloatArray]] = []

    def _enter_interval(self, interval: StationaryInterval) -> None:
        self.interval = interval
        self.bandits.set_live(interval.live)
        self.bandits.counts.value = interval.value

    def _generate_traffic(self, start: int, round_count: int) -> None:
        interval, stop = self.interval, start + round_count
        batch_size = max(1, MAX_BATCH_CELLS // len(interval.live))
        for batch_start in range(start, stop, batch_size):
            rows = np.arange(min(batch_size, stop - batch_start))
            draws = self._rng.random((3, len(rows)))
            visitors = self._cumulative_shares.searchsorted(
                draws[0] * self._cumulative_shares[-1], side="right"
            )
            requests = self._visitor_requests.select_rows(visitors)
            edges = self.bandits.compute_request_probabilities(requests, interval.live).cumsum(
                axis=1
            )
            ads = (edges <= draws[1, :, None] * edges[:, -1:]).sum(axis=1)

            ctr = self._relative_ctr[visitors] * interval.ctr
            mean_values = ctr * (interval.value * interval.live)
            gaps = mean_values.max(axis=1) - mean_values[rows, ads]
            self.regrets += gaps.sum() * np.mean(self._scenario.reward_range)
            clicked = np.flatnonzero(draws[2] < ctr[rows, ads])
            times = interval.get_time(batch_start) + clicked * interval.seconds_per_round
            self._pending_rounds.append((visitors, ads, clicked, times))

    def _flush_traffic(self, now: float) -> None:
        ad_count = len(self.interval.live)
        for visitors, ads, clicked, times in self._pending_rounds:
            requests = self._visitor_requests.select_rows(visitors)
            flags = self.bandits.record_decisions(requests, ads)[clicked]
            cell_indices = (visitors * ad_count + ads)[clicked]
            report_times = self._draw_report_times(times)
            clicks = np.stack((report_times, cell_indices, flags, report_times - times))
            self._click_queue.push_clicks(clicks)
        self._pending_rounds.clear()

        refresh_s = self._scenario.refresh * self.interval.seconds_per_round
        _, cells, flags, delays = self._click_queue.pop_due_clicks(
            now, LOOKAHEAD_REFRESHES * refresh_s
        )
        visitors, ads = np.divmod(cells.astype(np.intp), ad_count)
        requests = self._visitor_requests.select_rows(visitors)
        self.bandits.record_clicks(requests, ads, self._draw_rewards(len(ads)), flags, delays)
