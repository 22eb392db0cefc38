"""Context validation, targeting and schedules."""

import json
import random
from datetime import datetime

import pytest
from pydantic import ValidationError

from adbandit.domain.eligibility.base import SlotBatch
from adbandit.domain.requests import ChooseRequest
from adbandit.errors import InvalidInputError
from tests.support.planning import NOW, build_placement


def parse_context(context):
    return ChooseRequest.model_validate_json(json.dumps({"context": context})).context


def matches_targeting(targeting, context):
    """The documented rule, written with sets."""
    for key, condition in targeting.items():
        values = set(context.get(key, ()))
        if values & set(condition["not"]) if "not" in condition else not values & set(condition):
            return False
    return True


def test_context_values_are_normalized_to_lower_case_text():
    context = {"Country": " US ", "age": 30, "member": True, "ratio": 1.5, "topic": ["SQL", 7]}
    expected = {"country": "us", "age": "30", "member": "true", "ratio": "1.5"}
    assert parse_context(context) == expected | {"topic": ("sql", "7")}


@pytest.mark.parametrize(
    "context",
    [
        {"a": "x" * 65},
        {"a": ["x"] * 9},
        {"a": {"b": "c"}},
        {"": "x"},
        {f"k{n}": "x" for n in range(33)},
    ],
)
def test_context_beyond_the_limits_is_rejected(context):
    with pytest.raises(ValidationError, match="context"):
        parse_context(context)


def test_compiled_targeting_matches_the_documented_rule():
    rng, keys = random.Random(1), ["country", "device", "topic"]

    def draw_values_by_key(min_count):
        return {key: rng.sample("uvwxyz", rng.randint(min_count, 3)) for key in rng.sample(keys, 2)}

    targetings = [
        {key: {"not": values} if rng.random() < 0.4 else values for key, values in pairs.items()}
        for pairs in (draw_values_by_key(1) for _ in range(70))
    ]
    contexts = [draw_values_by_key(0) for _ in range(200)]
    ads = {f"ad{index}": {"targeting": each} for index, each in enumerate(targetings)}
    slots = SlotBatch(NOW, [], [*map(parse_context, contexts)])
    eligible = build_placement(ads).config.rules.compute_eligible_mask(slots)
    expected = [[matches_targeting(each, context) for each in targetings] for context in contexts]
    assert eligible.tolist() == expected


@pytest.mark.parametrize(
    ("windows", "local_time", "is_open"),
    [
        (["mon-fri 09:00-17:00"], "2027-01-15T09:00", True),
        (["mon-fri 09:00-17:00"], "2027-01-15T17:00", False),
        (["mon-fri 09:00-17:00"], "2027-01-16T12:00", False),
        (["Sat, Sun"], "2027-01-17T23:59", True),
        (["fri-mon"], "2027-01-19T00:00", False),
        (["sun 22:00-02:00"], "2027-01-18T01:59", True),
        (["9:00-10:00", "wednesday 12:00-24:00"], "2027-01-20T23:59", True),
    ],
)
def test_schedule_uses_the_placements_time_zone(windows, local_time, is_open):
    config = build_placement({"a": {"schedule": windows}}, timezone="Asia/Kolkata").config
    slot = SlotBatch(datetime.fromisoformat(local_time + "+05:30").timestamp(), [])
    assert config.rules.list_exclusion_reasons(slot) == [None if is_open else "schedule"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schedule": ["weekdays 9-5"]}, "schedule.0.*weekdays 9-5"),
        ({"schedule": ["mon 09:00-25:00"]}, "schedule.0.*between 00:00 and 24:00"),
        ({"targeting": {"country": []}}, "targeting.country.*at least one value"),
        ({"targeting": {"country": {"in": ["US"]}}}, "targeting.country.*'in'"),
        ({"prior": {"impressions": 5, "clicks": 6}}, "prior.*exceeds impressions"),
    ],
)
def test_invalid_setting_names_the_field_and_the_cause(fields, message):
    with pytest.raises(InvalidInputError, match=message):
        build_placement({"a": fields})
