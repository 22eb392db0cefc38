"""Arbitrary input is either accepted or rejected with an error that names the cause."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adbandit.catalog.ads_file import read_ads_file
from adbandit.catalog.editor import PlacementEditor
from adbandit.domain.decision_id import DecisionIdSigner
from adbandit.domain.settings import AdSettings, PlacementSettings
from adbandit.errors import InvalidDecisionIdError, InvalidInputError
from adbandit.policies import make_policy
from adbandit.policies.registry import get_policy_classes
from adbandit.storage.placements import Snapshot

seeded = settings(max_examples=400, deadline=None, derandomize=True, database=None)
PLAUSIBLE_STRINGS = [
    "ucb",
    "etc:pulls=1",
    "2027-01-01",
    "9999-12-31T23:59+14:00",
    "http://[",
    "https://a.b",
]
PLAUSIBLE_STRINGS += [
    "http://\u0080.x",
    "http://a..b",
    "../UTC",
    "Europe",
    "Europe/Paris",
    "name",
    "per_s",
]
strings = st.sampled_from(PLAUSIBLE_STRINGS) | st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | strings | st.dates() | st.times(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=4,
)


def generate_fields(model):
    return st.dictionaries(st.sampled_from(list(model.model_fields)), values, max_size=2)


@seeded
@given(st.text() | st.from_regex(r"[a-z.]{1,8}\.[\w+/=-]{62,66}", fullmatch=True))
def test_forged_decision_id_is_rejected(text):
    with pytest.raises(InvalidDecisionIdError):
        DecisionIdSigner("secret").verify(text)


@seeded
@given(st.text() | st.from_regex(r"(ucb|etc|auto):(\w{0,7}|pulls|delta)=.{0,8}", fullmatch=True))
def test_policy_text_is_parsed_or_error_names_the_cause(text):
    try:
        assert text.strip().startswith(make_policy(text).name)
    except InvalidInputError as error:
        # The message names the policy whose settings are invalid, or lists the known policies.
        name = text.partition(":")[0].strip()
        assert (name if name in get_policy_classes() else "thompson") in str(error)


@seeded
@given(generate_fields(PlacementSettings), generate_fields(AdSettings))
def test_fields_round_trip_or_error_names_the_placement(placement, ad):
    editor = PlacementEditor("p", Snapshot("", None, [], None, {}))
    try:
        editor.apply_patch(placement | {"ads": {"a": ad}})
        edit = editor.build_edit()
    except InvalidInputError as error:
        assert '"p"' in str(error)
        return
    stored = PlacementEditor(
        "p", Snapshot("", edit.record.encode(), list(edit.ads.values()), None, {})
    )
    assert stored.record.settings == editor.record.settings
    assert stored.ads["a"].settings == editor.ads["a"].settings


@seeded
@given(st.binary(max_size=6), st.integers(0, 60))
def test_corrupt_ads_file_is_parsed_or_error_names_the_file(tmp_path_factory, random_bytes, index):
    valid_toml = b'[placements.p]\npolicy = "ucb"\n[placements.p.ads.a]\ntitle = "A"\n'
    path = tmp_path_factory.getbasetemp() / "corrupt.toml"
    path.write_bytes(valid_toml[:index] + random_bytes + valid_toml[index + 1 :])
    try:
        assert all(isinstance(patch, dict) for patch in read_ads_file(path).values())
    except InvalidInputError as error:
        assert "corrupt.toml" in str(error)
