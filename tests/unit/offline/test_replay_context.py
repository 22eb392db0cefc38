"""Replay of contextual policies."""

import json

import numpy as np
import pandas as pd
import pytest

from adbandit.errors import InvalidInputError
from adbandit.offline.replay import chunks, replay
from studies.replay_coverage import CONTEXTUAL_KINDS, measure_coverage
from tests.support.paths import ROOT
from tests.support.servers import run_cli

OPEN_BANDIT_LOG = ROOT.parent / "shared/data/obd/random_all.csv.gz"
LINUCB = "linucb:alpha=0.5"


def generate_log(row_count=6000, probabilities=(0.5, 0.5), seed=1):
    """The ad that matches the topic has a CTR of 50%, and the other one 10%."""
    rng, topics = np.random.default_rng(seed), np.array(["python", "sql"])
    ads, visitors = rng.choice(2, row_count, p=probabilities), rng.integers(2, size=row_count)
    columns = {
        "time": np.arange(row_count),
        "ad": topics[ads],
        "probability": np.array(probabilities)[ads],
        "reward": 1 * (rng.random(row_count) < np.where(ads == visitors, 0.5, 0.1)),
        "topic": topics[visitors],
    }
    return pd.DataFrame(columns)


def replay_linucb(log, **options):
    return replay(log, LINUCB, runs=1, **options).summary()["results"][0]


@pytest.mark.parametrize("probabilities", [(0.5, 0.5), (0.8, 0.2)])
def test_contextual_policy_learns_from_context_columns(probabilities, monkeypatch):
    monkeypatch.setattr(chunks, "CONTEXT_CHUNK_ROWS", 2500)
    log = generate_log(10_000, probabilities)
    actual = replay(log, [LINUCB, "thompson"], runs=1, context_columns=["topic"])
    contextual, context_free = actual.results
    assert contextual.rounds == pytest.approx(len(log) * min(probabilities), rel=0.06)
    assert contextual.ctr == pytest.approx(0.49, abs=0.035) and contextual.beats_logged
    assert context_free.ctr == pytest.approx(0.3, abs=0.035)
    assert replay_linucb(log)["ctr"] == pytest.approx(0.3, abs=0.035)


def test_export_columns_are_used_without_an_option():
    log = generate_log(1000)
    exported = log.rename(columns={"topic": "context.topic"})
    assert replay_linucb(exported) == replay_linucb(log, context_columns=["topic"])


def test_result_is_independent_of_row_order_within_a_timestamp():
    log, options = generate_log(1000).assign(time=0), {"context_columns": ["topic"]}
    assert replay_linucb(log, **options) == replay_linucb(log[::-1], **options)


@pytest.mark.parametrize("template", ["news, {}", '["{}", "news"]'])
def test_multi_valued_cells_are_split_and_case_is_ignored(template):
    log = generate_log(1000)
    expected = replay_linucb(log.assign(topic=log.topic + ",news"), context_columns=["topic"])
    log["topic"] = [template.format(t.upper() if i % 2 else t) for i, t in enumerate(log.topic)]
    assert replay_linucb(log, context_columns=["topic"]) == expected


def test_logs_with_different_features_can_be_combined():
    log = generate_log().rename(columns={"topic": "context.topic"})
    actual = replay_linucb([log[:3000].drop(columns="context.topic"), log[3000:]])
    assert actual["ctr"] == pytest.approx((0.3 + 0.5) / 2, abs=0.035)


def test_contextual_policy_respects_eligibility_and_values():
    log = generate_log().assign(eligible="python sql")
    log["value"] = np.where(log.ad == "sql", 10.0, 1.0)
    restricted = log[log.ad == "python"].assign(eligible="python", probability=1.0)
    restricted = pd.concat([restricted, restricted.assign(time=restricted.time + 0.5)])
    actual = replay_linucb(pd.concat([log, restricted]), context_columns=["topic"])
    # Where it is eligible, "sql" earns 10 × 30% on average; elsewhere "python" earns 1 × 30%.
    assert actual["value"] == pytest.approx((3 + 0.3) / 2, abs=0.15)


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["colour"], 'no column "colour"'), (["reward"], "cannot be a feature"), ("topic", "a list")],
)
def test_invalid_context_columns_are_rejected(columns, message):
    with pytest.raises(InvalidInputError, match=message):
        replay(generate_log(100), context_columns=columns)


def test_interval_covers_simulated_mean():
    kind = CONTEXTUAL_KINDS["population, uniform"]._replace(row_count=2000)
    [(coverage, bias)] = measure_coverage(kind, [LINUCB], 30).values()
    assert coverage >= 0.9
    assert abs(bias) < 3.5


@pytest.mark.skipif(not OPEN_BANDIT_LOG.exists(), reason="needs the Open Bandit sample")
def test_open_bandit_user_features_are_replayed():
    flags = [f"--context-column=user_feature_{index}" for index in range(4)]
    process = run_cli("replay", OPEN_BANDIT_LOG, "--policy=linucb", "--runs=1", "--json", *flags)
    summary = json.loads(process.stdout)
    [result] = summary["results"]
    assert summary["columns"]["context.user_feature_3"] == "user_feature_3"
    assert result["rounds"] == pytest.approx(10_000 / 80, rel=0.3)
    assert result["interval"][0] <= summary["logged"] <= result["interval"][1]
