"""`adbandit apply`: the file owns what it names, and nothing else."""

import json
import os
import subprocess
import uuid

import pytest

from adbandit.cli.commands.apply import apply_file
from adbandit.errors import InvalidInputError
from tests.support.servers import ADBANDIT_COMMAND, build_environment, run_cli


@pytest.fixture
def name():
    return uuid.uuid4().hex[:8]


@pytest.fixture
def apply(worker_pool, name, tmp_path, capsys):
    """Apply a file in which `[P` opens this test's placement, and return the JSON result."""

    def apply_text(text, **flags):
        file = tmp_path / "ads.toml"
        file.write_text(text.replace("[P", f"[placements.{name}"))
        apply_file(file, redis=worker_pool.redis_url, as_json=True, **flags)
        return json.loads(capsys.readouterr().out)

    return apply_text


@pytest.fixture
def get_placement(worker_pool, name):
    return lambda: worker_pool.http.get(f"/placements/{name}").json()


def test_command_prints_changes_and_dry_run_saves_none(worker_pool, name, get_placement, tmp_path):
    file = tmp_path / "ads.toml"
    worker_pool.http.put(f"/placements/{name}", json={"ads": {"a": {"title": "Old"}}})
    worker_pool.choose_ad(name)
    text = f'[placements.{name}.ads]\r\na = {{ title = "Été" }}\r\nb = {{}}\r\n'
    file.write_bytes(text.encode("utf-8-sig"))
    changes = f'~ ad {name}/a\n    title: "Old" -> "Été"\n+ ad {name}/b\n'

    dry_run = run_cli("apply", file, "--dry-run", "--redis", worker_pool.redis_url)
    assert dry_run.stdout == changes + "2 changes to make; nothing was applied.\n"
    assert list(get_placement()["ads"]) == ["a"]
    result = run_cli("apply", file, ADBANDIT_REDIS=worker_pool.redis_url)
    assert result.stdout == changes + "2 changes applied.\n"
    assert "give a new creative a new id" in result.stderr
    assert worker_pool.get_counts(name) == {"a": 1, "b": 0}


def test_applying_again_changes_nothing_and_starts_no_new_exploration(worker_pool, name, apply):
    text = '[P]\npolicy = { name = "etc", pulls = 3 }\n[P.ads.a]\nends_at = 2040-01-01\nvalue = 2'
    apply(text)
    worker_pool.choose_ad(name)
    assert apply(text) == {"dry_run": False, "changes": [], "warnings": []}
    assert worker_pool.get_counts(name, "explored") == {"a": 1}


def test_file_removes_its_own_fields_and_keeps_api_edits(worker_pool, name, apply, get_placement):
    apply('[P]\npolicy = "ucb"\n[P.ads.a]\ntitle = "T"\ntext = "X"\nvalue = 2\nmax_impressions = 5')
    api_edit = {"paused": True, "title": "API", "value": 3}
    worker_pool.http.patch(
        f"/placements/{name}", json={"holdout": 0.1, "ads": {"a": api_edit, "b": {}}}
    )
    apply('[P.ads.a]\ntitle = "T"', yes=True)
    placement = get_placement()
    assert (placement["policy"], placement["holdout"]) == ({"name": "auto"}, 0.1)
    untouched = placement["ads"]["b"]
    assert placement["ads"]["a"] == untouched | {"title": "T", "paused": True, "value": 3}
    assert not untouched["paused"]


def test_listing_an_ad_again_reverts_a_prune_but_not_an_api_pause(
    worker_pool, name, apply, get_placement
):
    full_file = '[P.ads]\nkept = {}\npruned = { title = "T" }\nby-api = {}'
    apply(full_file)
    worker_pool.http.patch(f"/placements/{name}/ads/by-api", json={"paused": True})
    for text, prune, paused in [
        ("[P.ads.kept]", False, ["by-api"]),
        ("[P.ads.kept]", True, ["pruned", "by-api"]),
        ("[P.ads.kept]", False, ["pruned", "by-api"]),
        (full_file, True, ["by-api"]),
    ]:
        apply(text, prune=prune)
        ads = get_placement()["ads"]
        assert [ad for ad in ads if ads[ad]["paused"]] == paused
        assert ads["pruned"]["title"] == "T"


def test_warnings_for_changed_creatives_and_split_caps(worker_pool, name, apply):
    apply('[P.ads]\nserved = { title = "1" }\nunseen = { title = "1" }')
    worker_pool.choose_ad(name, include=["served"])
    [creative_warning] = apply('[P.ads]\nserved = { title = "2" }\nunseen = { title = "2" }')[
        "warnings"
    ]
    assert 'ad "served" has a new title' in creative_warning
    [cap_warning] = apply(
        "[P.ads]\na = { max_impressions = 9 }\nb = {}\n[P-2.ads]\na = {}\nb = {}"
    )["warnings"]
    assert f'ad "a" is capped and appears in {name}, {name}-2' in cap_warning


@pytest.mark.parametrize(
    ("invalid_text", "cause"),
    [
        ("[P-2.ads.a]\ndaily_impressions = -5", 'ad "a": daily_impressions: .*got -5'),
        ("[P-2.ads.a]\nstarts_at = 09:00:00", "starts_at: should be a date"),
        ("[P-2.ads.a]\nmin_share = 0.6\n[P-2.ads.b]\nmin_share = 0.6", "1.2 as the sum"),
        ('[[P-2.ads]]\ntitle = "T"', "ads should map"),
        ('[P-2.ads]\ntitle = "T"', 'ad "title": should be'),
        ("[placement.top]", 'unknown field "placement"'),
        ("[P.ads.good]", "not valid TOML.*line 2"),
    ],
)
def test_invalid_file_names_the_cause_and_applies_nothing(
    apply, get_placement, invalid_text, cause
):
    with pytest.raises(InvalidInputError, match=cause):
        apply(f"[P.ads.good]\n{invalid_text}")
    assert get_placement()["code"] == "unknown_placement"


def test_every_error_is_listed(apply):
    invalid_ad = "url = 1\ntitle = 1\ntext = 1\nimage = 1\nvalue = 0\nmin_share = 2"
    text = f'[P]\npolicy = "x"\nholdout = 2\n[P.ads.a]\n{invalid_ad}\n[P-2.ads.b]\ncolour = 1'
    with pytest.raises(InvalidInputError, match="9 errors") as raised:
        apply(text)
    fields = [line.split(": ")[1] for line in str(raised.value).splitlines()[1:]]
    assert sorted(fields) == sorted(
        ["policy", "holdout", "url", "title", "text", "image", "value", "min_share", "colour"]
    )


@pytest.mark.parametrize(
    ("partial_file", "expected_fields"),
    [
        ('[P]\ntimezone = "Asia/Tokyo"\n[P.ads.a]\ntitle = "T"', ["max_impressions", "paused"]),
        ("[P.ads.new]", ["timezone"]),
    ],
)
def test_removing_settings_requires_confirmation(
    apply, get_placement, partial_file, expected_fields
):
    apply('[P]\ntimezone = "Asia/Tokyo"\n[P.ads.a]\nmax_impressions = 5\npaused = true')
    original = get_placement()
    assert apply(partial_file, dry_run=True)["changes"]
    with pytest.raises(InvalidInputError, match="--yes") as raised:
        apply(partial_file)
    removal = str(raised.value).splitlines()[1]
    assert all(field in removal for field in expected_fields)
    assert get_placement() == original
    apply(partial_file, yes=True)
    assert get_placement() != original


def test_removing_a_default_value_needs_no_confirmation(apply):
    apply('[P]\npolicy = "auto"\n[P.ads.a]\nfallback = false')
    assert len(apply("[P.ads.a]")["changes"]) == 2


@pytest.mark.parametrize(("reply", "expected_timezone"), [(b"n\n", "Asia/Tokyo"), (b"y\n", "UTC")])
def test_terminal_prompts_before_removing_settings(
    worker_pool, name, apply, get_placement, tmp_path, reply, expected_timezone
):
    apply('[P]\ntimezone = "Asia/Tokyo"')
    (tmp_path / "ads.toml").write_text(f"[placements.{name}]")
    controller, terminal = os.openpty()
    with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(terminal) as stdin:
        keyboard.write(reply)
        result = subprocess.run(
            [*ADBANDIT_COMMAND, "apply", tmp_path / "ads.toml", "--redis", worker_pool.redis_url],
            stdin=stdin,
            capture_output=True,
            text=True,
            env=build_environment(),
        )
    assert result.stderr.startswith(f"Store: {worker_pool.redis_url}\n")
    assert "Continue?" in result.stderr
    assert get_placement()["timezone"] == expected_timezone


def test_normalized_values_are_not_reported_as_changes(apply):
    text = """
        [P]
        features = ["Country"]
        origins = ["https://News.Example:443/"]
        [P.ads.a]
        targeting = { Country = ["US", "CA"], device = { not = "Tablet" }, age = 30 }
        schedule = ["Mon-Fri 09:00-17:00"]
        prior = { impressions = 100, clicks = 1 }
    """
    assert len(apply(text)["changes"]) == 2
    assert apply(text)["changes"] == []
