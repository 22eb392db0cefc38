"""The closed forms of the random-effects model, against dense linear algebra."""

import numpy as np
import pytest

from adbandit.policies.auto.feature_solver import (
    SharedEffect,
    compute_contrast_variances,
    estimate_prior_variance,
    solve_effects,
)


def test_posterior_matches_the_inverse_of_the_precision_matrix():
    rng, prior_variance = np.random.default_rng(1), 0.3
    weights, measurements = rng.exponential(5, 6), rng.normal(size=6)
    design = np.column_stack((np.ones(6), np.eye(6)))
    precision = design.T * weights @ design + np.diag([0] + [1 / prior_variance] * 6)
    covariance = np.linalg.inv(precision)
    expected_means = (covariance @ design.T @ (weights * measurements))[1:]
    contrasts = design - weights @ design / weights.sum()

    solution = solve_effects((weights * measurements)[:, None], weights[:, None], prior_variance)
    assert prior_variance * solution.residuals[:, 0] == pytest.approx(expected_means)
    assert compute_contrast_variances(weights[:, None], prior_variance)[:, 0] == pytest.approx(
        np.diag(contrasts @ covariance @ contrasts.T)
    )


@pytest.mark.parametrize("true_variance", [0, 0.04, 0.5])
@pytest.mark.parametrize("shape", [(2, 1000), (40, 50)])
def test_empirical_bayes_recovers_the_prior_variance(true_variance, shape):
    rng, variance = np.random.default_rng(1), 0.0
    weights = rng.exponential(30, shape)
    measurements = rng.normal(size=shape[1]) + rng.normal(0, np.sqrt(true_variance + 1 / weights))
    for _ in range(6):
        solution = solve_effects(weights * measurements, weights, variance)
        variance, _ = estimate_prior_variance(solution, variance, 0.5, [SharedEffect((0,), 0)])
    assert variance == pytest.approx(true_variance, rel=0.25, abs=1e-3)
