"""`linucb` against a direct implementation of Li et al. (2010), Algorithm 1."""

import numpy as np
import pytest

from adbandit.policies.linucb import LinUcb
from tests.support.context_models import ModelDriver, build_counts

VALUES = [("device", name) for name in "ab"] + [("topic", name) for name in "uvwx"]


def draw_context(rng):
    topics = rng.choice(list("uvwx"), rng.integers(3), replace=False).tolist()
    return {"device": [str(rng.choice(list("ab")))], "topic": topics}


def encode_one_hot(context):
    return np.array([1.0] + [value in context[feature] for feature, value in VALUES])


@pytest.mark.parametrize("alpha", [0.0, 0.15, 1.0])
def test_estimates_and_choices_match_the_published_algorithm(alpha):
    rng = np.random.default_rng(1)
    driver = ModelDriver(LinUcb(alpha=alpha), ["device", "topic"], 3)
    driver.counts.value[:] = [1.0, 1.2, 0.9]
    matrices, vectors = np.tile(np.eye(7), (3, 1, 1)), np.zeros((3, 7))
    for _ in range(8):
        contexts = [draw_context(rng) for _ in range(40)]
        ads, rewards = rng.integers(3, size=40), rng.random(40) * (rng.random(40) < 0.4)
        driver.observe(contexts, ads, 1, 0)
        driver.observe(contexts, ads, 0, rewards)
        driver.refresh()
        for context, ad, reward in zip(contexts, ads, rewards, strict=True):
            x = encode_one_hot(context)
            matrices[ad] += np.outer(x, x)
            vectors[ad] += reward * x

        inverses, regressors = (
            np.linalg.inv(matrices),
            np.array(list(map(encode_one_hot, contexts))),
        )
        means = np.einsum("ri,aij,aj->ra", regressors, inverses, vectors)
        bonuses = alpha * np.sqrt(np.einsum("ri,aij,rj->ra", regressors, inverses, regressors))
        expected_ads = ((means + bonuses) * driver.counts.value).argmax(axis=1)
        assert driver.estimate_rates(contexts) == pytest.approx(means)
        assert (driver.compute_probabilities(contexts) == np.eye(3)[expected_ads]).all()


def test_without_features_the_regressor_is_a_constant():
    counts = build_counts(2)
    counts.impressions[:], counts.reward[:] = [99, 3], [20, 0]
    indices = LinUcb(alpha=0.5).describe(counts)["index"]
    assert indices[0] == pytest.approx([20 / 100 + 0.5 / 10, 0.5 / 2])
