"""Inputs and assertions for policy tests."""

import numpy as np

from adbandit.policies import Counts


def build_counts(impressions, reward, value=None, live=None, log_delay=0.0):
    """Build the counts of one bandit, or of one bandit per row of 2-D arguments."""
    impressions, reward = np.array(impressions, float), np.array(reward, float)
    ad_count = impressions.shape[-1]
    value = np.ones(ad_count) if value is None else np.array(value, float)
    live = np.ones(ad_count, bool) if live is None else np.array(live)
    rounds = impressions.sum(axis=-1, keepdims=True)
    clicks = np.ceil(reward)
    return Counts(
        impressions, reward, clicks, clicks * log_delay, value, live, rounds, int(live.sum())
    )


def assert_frequencies(ads, probabilities, allowed_count=0):
    """Assert that each ad's frequency in `ads` is within 4.5 standard errors of its probability.

    `allowed_count` widens the tolerance, for rare ads that the normal approximation does not fit.
    """
    probabilities = np.array(probabilities)
    frequencies = np.bincount(np.ravel(ads), minlength=len(probabilities)) / np.size(ads)
    tolerance = 4.5 * np.sqrt(probabilities * (1 - probabilities) / np.size(ads))
    assert (
        abs(frequencies - probabilities) <= tolerance + (allowed_count + 1e-9) / np.size(ads)
    ).all(), (
        frequencies,
        probabilities,
    )
