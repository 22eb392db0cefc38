"""Plain NumPy loops over one run, which the simulator and replay are compared with."""

import numpy as np

from adbandit.domain.array_types import FloatArray, IntArray
from adbandit.offline.bandit_batch import BanditBatch
from adbandit.policies import make_policy

STEP_COUNT = 10_000  # a loop's rate does not depend on its length

rng = np.random.default_rng(1)


def simulate_ucb(ctr: FloatArray) -> None:
    impressions, clicks = np.zeros(len(ctr)), np.zeros(len(ctr))
    log_term = np.log(len(ctr) * STEP_COUNT / 0.05)
    for step in range(STEP_COUNT):
        if step < len(ctr):
            ad = step
        else:
            ad = (clicks / impressions + np.sqrt(log_term / impressions)).argmax()
        impressions[ad] += 1
        clicks[ad] += rng.random() < ctr[ad]


def simulate_thompson(ctr: FloatArray) -> None:
    successes, failures = np.ones(len(ctr)), np.ones(len(ctr))
    for _ in range(STEP_COUNT):
        ad = rng.beta(successes, failures).argmax()
        (successes if rng.random() < ctr[ad] else failures)[ad] += 1


def simulate_auto(ctr: FloatArray) -> None:
    """Run the policy's own code on one bandit, refreshed every 5 s as in the simulator."""
    bandits = BanditBatch(make_policy("auto"), 1, np.ones(len(ctr), bool), rng)
    for step in range(STEP_COUNT):
        if step % 5 == 0:
            bandits.refresh_policy(step)
            cumulative_probabilities = bandits.compute_probabilities().cumsum()
        ad = cumulative_probabilities.searchsorted(rng.random() * cumulative_probabilities[-1])
        bandits.counts.impressions[0, 0, ad] += 1
        if rng.random() < ctr[ad]:
            bandits.record_rewards(np.array([ad]))


def replay_ucb(logged_ads: IntArray, logged_rewards: FloatArray, ad_count: int) -> None:
    impressions, rewards = np.full(ad_count, 1e-9), np.zeros(ad_count)
    log_term = np.log(len(logged_ads) / 0.05)
    for ad, reward in zip(logged_ads, logged_rewards, strict=True):
        if np.argmax(rewards / impressions + np.sqrt(log_term / impressions)) == ad:
            impressions[ad] += 1
            rewards[ad] += reward


SIMULATION_LOOPS = {"ucb": simulate_ucb, "thompson": simulate_thompson, "auto": simulate_auto}
