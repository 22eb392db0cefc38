"""Simulates continuous monitoring of the winner test and the confidence sequences.

    python -m studies.winners [RUNS]

For each case it prints how often and how soon a winner is declared, and how often an interval
ever excludes the true value. docs/evaluation/winners.md has the table.
"""

import sys
from typing import NamedTuple

import numpy as np

from adbandit.analytics import confidence_sequences
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.policies import make_policy
from loadtest.markdown import format_markdown_table

CHECK_INTERVAL = 100  # decisions between two evaluations of the tests
REFRESH_INTERVAL = 10  # decisions drawn from the same counts
HOURLY_CTR_FACTORS = 1 + 0.8 * np.sin(np.arange(24) * np.pi / 12)  # from 0.2 to 1.8
NO_WINNER = -1


class Case(NamedTuple):
    policy: str
    ctr: tuple[float, ...]
    rounds: int = 20_000
    decisions_per_hour: int = 500
    has_daily_cycle: bool = False
    holdout: float = 0
    mean_delay_s: float = 0
    # Overrides the policy: the first ad gets 90% of high-CTR hours and 10% of the others.
    is_skewed: bool = False


class Outcome(NamedTuple):
    """One entry per run."""

    first_winner: np.ndarray  # an ad index, or NO_WINNER
    decisions_until_winner: np.ndarray  # infinite with NO_WINNER
    rate_interval_missed: np.ndarray  # shaped [runs, ads]
    lift_interval_missed: np.ndarray


class MonitoringSimulation:
    """Independent runs of one case, vectorized over the runs."""

    def __init__(self, case, run_count, seed=1):
        self._case, self._run_count, self._ad_count = case, run_count, len(case.ctr)
        self._rng = np.random.default_rng(seed)
        live = np.ones(self._ad_count, bool)
        self._bandits = BanditBatch(make_policy(case.policy), run_count, live, self._rng)
        shape = run_count, self._ad_count
        # Hours that can still receive clicks, newest first: shaped [runs, hours, ads].
        open_hours_shape = run_count, 3 if case.mean_delay_s else 1, self._ad_count
        self._hourly_counts = np.zeros((3, *open_hours_shape), int)
        self._impressions, self._clicks, self._pending_clicks = self._hourly_counts
        self._closed_hours_log_ratios = self._compute_log_ratios()
        self._expected_clicks = np.zeros(shape)
        self._clicks_by_arm = np.zeros((2, run_count))  # of the policy, and of the holdout
        self._true_lift = np.zeros(run_count)
        self._outcome = Outcome(
            np.full(run_count, NO_WINNER),
            np.full(run_count, np.inf),
            np.zeros(shape, bool),
            np.zeros(run_count, bool),
        )

    def run(self):
        case = self._case
        for decision_count in range(REFRESH_INTERVAL, case.rounds + 1, REFRESH_INTERVAL):
            elapsed_hours = (decision_count - REFRESH_INTERVAL) / case.decisions_per_hour
            self._serve_decisions(elapsed_hours)
            if decision_count % CHECK_INTERVAL == 0:
                self._check_winners(decision_count, elapsed_hours)
                self._check_intervals()
            if decision_count % case.decisions_per_hour == 0:
                self._close_oldest_hour()
        return self._outcome

    def _serve_decisions(self, elapsed_hours):
        case, rng, bandits = self._case, self._rng, self._bandits
        ctr_factor = HOURLY_CTR_FACTORS[int(elapsed_hours) % 24] if case.has_daily_cycle else 1
        ctr = np.array(case.ctr) * ctr_factor
        bandits.refresh_policy(elapsed_hours * 3600)
        probabilities = bandits.compute_probabilities()[:, 0]
        if case.is_skewed:
            shares = [0.9, 0.1] if ctr_factor > 1 else [0.1, 0.9]
            probabilities = np.tile(shares, (self._run_count, 1))
        self._true_lift += (
            REFRESH_INTERVAL * (1 - case.holdout) * (probabilities @ ctr - ctr.mean())
        )

        holdout_counts = rng.binomial(REFRESH_INTERVAL, case.holdout, self._run_count)
        impressions_by_arm = np.stack(
            [
                rng.multinomial(REFRESH_INTERVAL - holdout_counts, probabilities),
                rng.multinomial(holdout_counts, [1 / self._ad_count] * self._ad_count),
            ]
        )
        clicks_by_arm = rng.binomial(impressions_by_arm, ctr)
        self._clicks_by_arm += clicks_by_arm.sum(axis=-1)
        impressions = impressions_by_arm.sum(axis=0)
        self._expected_clicks += impressions * ctr
        self._impressions[:, 0] += impressions
        self._pending_clicks[:, 0] += clicks_by_arm.sum(axis=0)

        step_s = REFRESH_INTERVAL * 3600 / case.decisions_per_hour
        arrival_probability = -np.expm1(-step_s / case.mean_delay_s) if case.mean_delay_s else 1
        arrived_clicks = rng.binomial(self._pending_clicks, arrival_probability)
        self._clicks += arrived_clicks
        self._pending_clicks -= arrived_clicks

        cells = bandits.get_cell_indices(*np.indices(impressions.shape)).ravel()
        bandits.record_impressions(cells, impressions.ravel())
        clicked_cells = cells.repeat(arrived_clicks.sum(axis=1).ravel())
        delays = rng.exponential(case.mean_delay_s, len(clicked_cells))
        bandits.record_rewards(clicked_cells, delay=delays)

    def _compute_log_ratios(self, hours=slice(None), observed_fraction=1):
        """Return the log likelihood ratios of the open `hours`, with each ad as the leader."""
        return np.array(
            [
                confidence_sequences.compute_log_likelihood_ratios(
                    self._impressions[:, hours], self._clicks[:, hours], observed_fraction, ad
                )
                for ad in range(self._ad_count)
            ]
        )

    def _check_winners(self, decision_count, elapsed_hours):
        counts, outcome = self._bandits.counts, self._outcome
        newest_age = elapsed_hours % 1 + REFRESH_INTERVAL / self._case.decisions_per_hour
        ages_s = (newest_age + np.arange(self._impressions.shape[1])) * 3600
        mean_log_delay = counts.log_delay.sum(axis=-1) / np.maximum(counts.clicks.sum(axis=-1), 1)
        observed_fraction = confidence_sequences.estimate_observed_click_fraction(
            self._impressions, ages_s, mean_log_delay[..., None]
        )
        log_ratios = self._closed_hours_log_ratios + self._compute_log_ratios(
            observed_fraction=observed_fraction
        )
        for ad in range(self._ad_count):
            is_winner = confidence_sequences.is_significant_winner(log_ratios[ad], ad)
            is_first_winner = is_winner & (outcome.first_winner == NO_WINNER)
            outcome.first_winner[is_first_winner] = ad
            outcome.decisions_until_winner[is_first_winner] = decision_count

    def _check_intervals(self):
        counts, outcome = self._bandits.counts, self._outcome
        impressions = counts.impressions[:, 0]
        lower, upper = confidence_sequences.compute_rate_interval(impressions, counts.reward[:, 0])
        true_rate = self._expected_clicks / np.maximum(impressions, 1)
        outcome.rate_interval_missed[(true_rate < lower) | (true_rate > upper)] = True
        if self._case.holdout:
            for run in range(self._run_count):
                stratum = self._case.holdout, *self._clicks_by_arm[:, run]
                lower, upper = confidence_sequences.compute_lift_interval([stratum])
                outcome.lift_interval_missed[run] |= not lower <= self._true_lift[run] <= upper

    def _close_oldest_hour(self):
        self._closed_hours_log_ratios += self._compute_log_ratios(hours=slice(-1, None))
        self._hourly_counts[:] = np.roll(self._hourly_counts, 1, axis=2)
        self._hourly_counts[:, :, 0] = 0


CASES = [
    *(
        Case(policy, ctr, has_daily_cycle=has_daily_cycle)
        for policy in ("uniform", "auto")
        for ctr in ((0.02,) * 2, (0.02,) * 5)
        for has_daily_cycle in (False, True)
    ),
    Case("auto", (0.01, 0.01), rounds=200_000, decisions_per_hour=2_000, has_daily_cycle=True),
    Case("auto", (0.1, 0.1), rounds=80_000, decisions_per_hour=100, has_daily_cycle=True),
    Case("auto", (0.1, 0.1), decisions_per_hour=20_000),
    *(
        Case(policy, (0.1, 0.1), has_daily_cycle=True)
        for policy in ("ucb", "kl-ucb", "thompson", "epsilon-greedy")
    ),
    Case("uniform", (0.02, 0.02), has_daily_cycle=True, is_skewed=True),
    *(
        Case(policy, (0.02, 0.02), rounds=40_000, decisions_per_hour=20_000, mean_delay_s=600)
        for policy in ("auto", "etc:pulls=5000")
    ),
    Case("uniform", (0.2, 0.05), rounds=5_000),
    Case("uniform", (0.03, 0.02)),
    Case("uniform", (0.03, 0.02), decisions_per_hour=20_000, mean_delay_s=20),
    Case("ucb", (0.5, 0.2), rounds=5_000),
    Case("auto", (0.03, 0.02), rounds=100_000),
    Case("auto", (0.03, 0.02), rounds=100_000, holdout=0.1),
    Case("auto", (0.1, 0.05, 0.025), holdout=0.2, has_daily_cycle=True),
    Case("auto", (0.02, 0.02), holdout=0.1, has_daily_cycle=True),
]


def summarize_case(case, run_count):
    outcome = MonitoringSimulation(case, run_count).run()
    best_ads = np.flatnonzero(np.array(case.ctr) == max(case.ctr))
    true_winner = best_ads[0] if len(best_ads) == 1 else NO_WINNER
    has_winner = outcome.first_winner != NO_WINNER
    median_decisions = np.median(outcome.decisions_until_winner)
    conditions = {
        "daily cycle": case.has_daily_cycle,
        f"holdout {case.holdout:.0%}": case.holdout,
        f"delay {case.mean_delay_s:g} s": case.mean_delay_s,
    }
    return {
        "policy": "skewed" if case.is_skewed else f"`{case.policy}`",
        "CTRs, %": ", ".join(f"{100 * ctr:g}" for ctr in case.ctr),
        "decisions": case.rounds,
        "per hour": case.decisions_per_hour,
        "conditions": ", ".join(label for label, applies in conditions.items() if applies),
        "winner declared": f"{has_winner.mean():.1%}",
        "false winner": f"{(has_winner & (outcome.first_winner != true_winner)).mean():.1%}",
        "median decisions": round(median_decisions) if np.isfinite(median_decisions) else "",
        "rate interval missed": (
            "" if case.mean_delay_s else f"{outcome.rate_interval_missed.mean():.1%}"
        ),
        "lift interval missed": f"{outcome.lift_interval_missed.mean():.1%}"
        if case.holdout
        else "",
    }


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(format_markdown_table([summarize_case(case, run_count) for case in CASES]))
