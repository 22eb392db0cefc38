"""Scenarios with a population, and the regret of `auto` on them."""

import gzip

import numpy as np
import pytest

from adbandit.errors import InvalidInputError
from adbandit.offline.simulate import simulate
from adbandit.offline.simulate.population import Population
from adbandit.offline.simulate.scenario import Scenario
from adbandit.policies import Policy
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples/populations"
TWO_VISITOR_TYPES = (
    'share,Device,topic,ctr_0,ctr_1\n3,Phone,"sql, Python",0.2,0.1\n1,desktop,,0.1,0.5\n'
)


@pytest.fixture
def population_path(tmp_path):
    path = tmp_path / "visitors.csv"
    path.write_text(TWO_VISITOR_TYPES)
    return path


def measure_regrets(population, policies, rounds=20_000, runs=1, **fields):
    scenario = {"population": population, "rounds": rounds} | fields
    return [result.regrets.mean() for result in simulate(scenario, policies, runs, 1).results]


def test_population_path_is_relative_to_the_scenario_file(tmp_path):
    (tmp_path / "visitors.csv.gz").write_bytes(gzip.compress(TWO_VISITOR_TYPES.encode()))
    (tmp_path / "scenario.toml").write_text('population = "visitors.csv.gz"\nrounds = 10')
    scenario = Scenario.from_file(tmp_path / "scenario.toml")
    assert scenario.ctr == pytest.approx([0.175, 0.2])
    assert scenario.population.contexts == [
        {"device": ("phone",), "topic": ("sql", "python")},
        {"device": ("desktop",)},
    ]


def test_regret_is_against_the_best_ad_for_each_visitor(population_path):
    expected = 20_000 * (0.75 * 0.1 / 2 + 0.25 * 0.4 / 2)
    assert measure_regrets(population_path, ["uniform"]) == pytest.approx([expected], rel=0.03)


def test_change_scales_an_ad_or_adds_one(population_path):
    changes = [{"at": 0, "ad": 0, "ctr": 0.35}, {"at": 0, "ad": 2, "ctr": 0.3}]
    expected = 20_000 * (0.75 * (0.3 + 0.1) / 3 + 0.25 * (0.3 + 0.2) / 3)
    regrets = measure_regrets(population_path, ["uniform"], change=changes)
    assert regrets == pytest.approx([expected], rel=0.03)


def test_user_policy_reads_the_context_and_the_ad_ids(population_path):
    class ByTopic(Policy):
        name = "by-topic"
        uses_context = True

        def probabilities(self, counts, eligible, rng):
            best_id = "0" if "sql" in counts.context["topic"] else "1"
            return np.array([ad_id == best_id for ad_id in counts.ad_ids], float)

    assert measure_regrets(population_path, [ByTopic()], rounds=1000) == [0]


def test_explore_then_commit_learns_from_late_clicks(population_path):
    population_path.write_text("share,ctr_0,ctr_1\n1,0.1,0.5\n")
    [regret] = measure_regrets(population_path, ["etc:pulls=200"], refresh=10, click_delay_s=20)
    assert regret == pytest.approx(200 * 0.4, rel=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("share,ctr_0\n", "at least one row"),
        ("share,device\n1,a\n", "column ctr_0 is missing"),
        ("share,ctr_0,ctr_2\n1,0,0\n", "column ctr_1 is missing"),
        ("device,ctr_0\na,0.1\n", "column share is missing"),
        ("share,ctr_0,ctr_0\n1,0,0\n", "repeats a column"),
        ("share,ctr_0\n1,0.1\n1,2\n", "ctr_0 in row 2 is 2"),
        ("share,ctr_0\nnan,0.1\n", "share in row 1 is nan"),
        ("share,ctr_0\n1,high\n", "column ctr_0: .*high"),
        ("share,ctr_0\n1\n", "row 1 has 1 fields"),
        ("share,ctr_0\n0,0.1\n", "every share is 0"),
    ],
)
def test_invalid_population_names_the_cause(population_path, text, message):
    population_path.write_text(text)
    with pytest.raises(InvalidInputError, match=f"visitors.csv: .*{message}"):
        Scenario.from_fields({"population": population_path, "rounds": 10})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ctr": [0.1]}, "population or ctr"),
        ({"segments": {"a": {}}}, "population or segments"),
        ({"population": 3}, "path of a CSV file"),
        ({"population": "absent.csv"}, "absent.csv.*No such file"),
        ({"daily": [3.0] * 7}, "a CTR exceeds 1"),
    ],
)
def test_invalid_population_scenario_names_the_cause(population_path, fields, message):
    with pytest.raises(InvalidInputError, match=message):
        Scenario.from_fields({"population": population_path, "rounds": 10} | fields)


def test_auto_learns_topics_despite_late_clicks_and_a_daily_cycle():
    scenario = Scenario.from_file(EXAMPLES / "topic-match.toml", rounds=150_000)
    auto, thompson = simulate(scenario, ["auto", "thompson"], runs=1, seed=1).results
    assert auto.regrets.mean() < 0.4 * thompson.regrets.mean()


def test_auto_learns_an_effect_that_only_a_cross_shows():
    contexts = [{"x": [x], "y": [y]} for x in "01" for y in "01"]
    ctr = np.array([[0.1, 0.02], [0.02, 0.1], [0.02, 0.1], [0.1, 0.02]])
    population = Population(["x", "y"], contexts, np.full(4, 0.25), ctr)
    auto, linucb = measure_regrets(population, ["auto", "linucb"], rounds=40_000, runs=3)
    assert auto < 0.3 * linucb
