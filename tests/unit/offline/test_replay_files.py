"""Variants of a log file give the same result, or an error that names the invalid row."""

import gzip
import json
import random
import re
import shlex
import subprocess
import sys
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from adbandit.errors import InvalidInputError
from adbandit.offline.io.duckdb_session import open_duckdb
from adbandit.offline.io.log_schema import LogOptions
from adbandit.offline.io.observed_scenario import read_observed_scenario
from adbandit.offline.replay import replay
from tests.support.paths import ROOT, read_code_blocks
from tests.support.servers import run_cli, run_shell_script

DATA_DIRECTORY = Path(__file__).parent / "data"
HEADER = ["time", "ad", "probability", "reward"]
PROBABILITIES = {"007": 0.5, "7": 0.25, "spring, sale": 0.25}
_rng = random.Random(1)
ROWS = [  # five per timestamp, so that the order of ties matters
    (
        datetime(2026, 3, 9) + timedelta(hours=i // 5 * 2),
        ad,
        PROBABILITIES[ad],
        int(_rng.random() < 0.2),
    )
    for i, ad in enumerate(_rng.choices(list(PROBABILITIES), list(PROBABILITIES.values()), k=400))
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def summarize_replay(log, **options):
    actual = replay(log, ["uniform", "fixed:ad=007", "epsilon-greedy"], runs=1, **options).summary()
    return actual["rows"], actual["clicks"], actual["results"]


@cache
def summarize_clean_replay():
    return summarize_replay(FRAME)


def format_csv(frame=FRAME, **options):
    return frame.to_csv(index=False, **options)


def insert_line(number, line):
    lines = format_csv().splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


CSV_VARIANTS = {
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "UTF-16": format_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "tabs": format_csv(sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + format_csv(lineterminator="\r\n"),
    "mixed line ends": format_csv().replace("\n", "\r\n", 7),
    "title": "Ad report, March\n\n" + format_csv(),
    "title as a spreadsheet pads it": "\ufeffAd report;;;\r\n;;;\r\n"
    + format_csv(sep=";", lineterminator="\r\n"),
    "empty rows": "\n" + insert_line(9, "\n,,,\n \t ") + "\n\n",
    "other names and case": format_csv(header=["Timestamp", "Ad ID", "PROPENSITY", " Clicked"]),
    "True and False": format_csv(FRAME.astype({"reward": bool})),
    "day first": format_csv(date_format="%d/%m/%Y %H:%M"),
    "month first": format_csv(date_format="%m/%d/%y %I:%M:%S %p"),
    "dots": format_csv(date_format="%d.%m.%Y %H:%M:%S"),
    "spreadsheet days": format_csv(
        FRAME.assign(time=(FRAME.time - datetime(1899, 12, 30)) / timedelta(days=1))
    ),
    "Unix milliseconds": format_csv(
        FRAME.assign(time=FRAME.time.map(lambda t: int(t.timestamp() * 1e3)))
    ),
    "several zones": format_csv(
        FRAME.assign(
            time=[f"{t + timedelta(hours=i % 9)}+0{i % 9}:00" for i, t in enumerate(FRAME.time)]
        )
    ),
    "date and time apart": format_csv(
        FRAME.assign(date=FRAME.time.dt.date, time=FRAME.time.dt.time)
    ),
    "shuffled": format_csv(FRAME.sample(frac=1, random_state=1)[HEADER[::-1]]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_clean_result(write_file, variant):
    assert summarize_replay(write_file(CSV_VARIANTS[variant])) == summarize_clean_replay()


def test_mixed_formats_match_clean_result(write_file, tmp_path):
    lines = FRAME[100:250].to_json(orient="records", lines=True, date_format="iso")
    db = duckdb.connect()
    db.register("frame", FRAME[250:])
    db.execute(f"COPY frame TO '{tmp_path}/c.parquet'")
    gzip_path = write_file(gzip.compress(format_csv(FRAME[:100]).encode()), "it's [a]*.csv.gz")
    assert (
        summarize_replay([tmp_path / "c.parquet", gzip_path, write_file(lines, "b.jsonl")])
        == summarize_clean_replay()
    )
    with pytest.raises(InvalidInputError, match="only once"):
        replay([gzip_path, gzip_path])
    with pytest.raises(InvalidInputError, match="other columns"):
        replay([gzip_path, FRAME.drop(columns="probability")])


def test_ad_ids_are_compared_as_text(write_file):
    long, short = replay(write_file(format_csv()), ["fixed:ad=007", "fixed:ad=7"]).results
    assert (long.matched, short.matched) == ((FRAME.ad == "007").sum(), (FRAME.ad == "7").sum())


def test_columns_can_be_named_explicitly(write_file):
    path = write_file(format_csv(header=["when", "banner's name", "p", "y"]))
    with pytest.raises(InvalidInputError, match="`ad_column`"):
        replay(path)
    names = {"time": "when", "ad": "banner's name", "probability": "p", "reward": "y"}
    assert (
        summarize_replay(path, **{f"{role}_column": name for role, name in names.items()})
        == summarize_clean_replay()
    )


@pytest.mark.parametrize("number", [2, 300])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2026-03-09,7,0.25,", '"reward" is missing'),
        ("2026-03-09,7,0.25,1.5", "\"reward\" is '1.5'"),
        ("2026-03-09,7,0.25,NaN", "\"reward\" is 'NaN'"),
        ("2026-03-09,7,0,1", "\"probability\" is '0'"),
        ("2026-03-09,,0.25,1", '"ad" is missing'),
        ("soon,7,0.25,1", "\"time\" is 'soon'"),
        ("2026-03-09,7", "too few cells"),
        ("2026-03-09,7,0,25,1", "too many cells"),
    ],
)
def test_invalid_row_error_has_line_number(write_file, number, line, cause):
    with pytest.raises(InvalidInputError, match=rf"log.csv, line {number + 2}\b.*{cause}"):
        replay(write_file("A title\n\n" + insert_line(number, line)))


def test_line_number_is_correct_deep_in_a_second_file(write_file):
    rows = "2026-03-09 10:00:00,7,0.25,0\n" * 400_000
    for invalid_row in "2026-03-09,7,0.25,2\n", "2026-03-09,7\n":
        with pytest.raises(InvalidInputError, match=r"big.csv, line 400403\b"):
            replay(
                [
                    write_file(format_csv()),
                    write_file(format_csv() + rows + "\n" + invalid_row + rows, "big.csv"),
                ]
            )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"ad": "a", "reward": 0}\n{"ad": "a", "rew\n{"ad": "b"}\n', "line 2"),
        ("a.jsonl", '{"ad": "a", "reward": 0}\n{"ad": "b"}\n', "row 2"),
        (
            "a.csv.gz",
            gzip.compress((format_csv() + format_csv(header=False) * 99).encode())[:-2000],
            "a.csv.gz",
        ),
        ("a.csv", insert_line(30, '2026-03-09,"7,0.25,1'), "line"),
        (
            "a.csv",
            "ad,reward,unused\n" + "a,0,x\n" * 5000 + "a,0\n",
            "line 5002: the row has too few",
        ),
        ("a.csv", b"ad,reward\n" + b"a,0\n" * 5000 + b"caf\xe9,0\n", "UTF-8"),
        ("a.parquet", "not Parquet", "a.parquet"),
        ("a.csv", "", "empty"),
        ("a.csv", "ad,reward\n", "no row"),
        ("a.csv", "ad,Ad,reward\na,b,1\n", "two columns"),
        ("a.csv", "ad,impressions,clicks\na,100,1\n", "simulate --from-totals"),
        ("a.csv", "date,ad,reward\n01/02/2026,a,1\n02/01/2026,a,1\n", "`day_first=True`"),
        ("a.csv", "a,b\n" + "0,1\n" * 9 + "1,\n", "line 11"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_unreadable_file_error_names_the_cause(write_file, name, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        replay(write_file(content, name))


def test_urls_and_extensions_are_not_fetched():
    with pytest.raises(InvalidInputError, match="no such file"):
        replay("http://127.0.0.1/log.csv")
    with open_duckdb() as db:
        query = (
            "SELECT DISTINCT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        )
        assert db.sql(query).fetchall() == [("false",)]


def test_unfilled_slots_are_counted_separately(write_file):
    path = write_file(insert_line(5, "2026-03-09,,,\n,,,"))
    assert summarize_replay(path) == summarize_clean_replay()
    assert replay(path, "uniform").unfilled == 1


def test_clicks_are_joined_from_a_separate_file(write_file):
    impressions = FRAME.assign(request=[f"{i:04}" for i in range(400)])
    clicked = impressions.request[impressions.reward == 1].tolist()
    clicks = write_file("\n".join(["Request", *clicked, *clicked[:5], "1", "lost"]), "clicks.csv")
    log, options = (
        write_file(format_csv(impressions.drop(columns="reward"))),
        {"clicks": clicks, "join_on": "request"},
    )
    assert summarize_replay(log, **options) == summarize_clean_replay()
    assert "match no row, left out: 2" in str(replay(log, "uniform", **options))
    observed = read_observed_scenario(log, LogOptions(**options))
    assert observed.fields == read_observed_scenario(FRAME).fields
    with pytest.raises(InvalidInputError, match=r"bad.csv, line 3.*from 0 to 1"):
        replay(
            log,
            clicks=write_file("request,reward\n0001,1\n0002,5\n", "bad.csv"),
            join_on="request",
        )
    with pytest.raises(InvalidInputError, match="several rows"):
        replay(pd.concat([impressions, impressions]), **options)


def test_suggested_simulate_command_runs(write_file):
    skewed = FRAME.assign(probability=FRAME.probability.where(FRAME.index > 0, 0.001))
    path = write_file(
        format_csv(skewed, header=["time", "my ad", "probability", "reward"]), "my log.csv"
    )
    output = str(replay(path, "ucb", ad_column="my ad"))
    process = run_cli(*shlex.split(re.search("adbandit (simulate .*)", output)[1]), "--json")
    assert json.loads(process.stdout)["rounds"] == 400


def test_documented_examples_run(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    output = run_shell_script("".join(read_code_blocks("docs/how-to/replay.md", "sh")), tmp_path)
    for code in read_code_blocks("docs/how-to/replay.md", "python"):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert re.search(r"^auto .* better", output, re.MULTILINE)
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")


def test_cli_messages_name_flags(write_file):
    path = write_file(format_csv(FRAME.drop(columns="probability")))
    assert re.search("--uniform .* --estimate-probabilities", run_cli("replay", path).stderr)
    process = run_cli("replay", path, "--policy=uniform", "--estimate-probabilities")
    assert "Assumed (--estimate-probabilities)" in process.stdout


def test_guessed_time_column_without_times_is_ignored():
    path = DATA_DIRECTORY / "log-weekday-column.csv"
    actual = replay(path, "uniform", uniform=True)
    assert actual.results[0].ctr == pytest.approx(pd.read_csv(path).click.mean())
    assert 'Column "day" was ignored: it has no times.' in actual.notes
    with pytest.raises(InvalidInputError, match="'Monday'"):
        replay(path, "uniform", uniform=True, time_column="day")


def test_guessed_value_column_without_values_is_ignored(write_file):
    path = write_file(format_csv(FRAME.assign(value="blue")))
    assert summarize_replay(path) == summarize_clean_replay()
    assert 'Column "value" was ignored' in str(replay(path, "uniform"))


@pytest.mark.parametrize(
    "options", [{}, {"reward_column": "_label_cost"}, {"cost_column": "_label_cost"}]
)
def test_vowpal_wabbit_costs_are_negated(options):
    path = DATA_DIRECTORY / "log-costs.jsonl"
    click_count = path.read_text().count('"_label_cost": -1.0')
    summary = replay(path, "uniform", **options).summary()
    assert (summary["rows"], summary["clicks"]) == (20, click_count)
    assert summary["logged"] == click_count / 20


def test_cost_column_is_used_only_if_it_has_negated_rewards():
    log = FRAME.drop(columns="reward")
    assert summarize_replay(log.assign(cost=-FRAME.reward)) == summarize_clean_replay()
    with pytest.raises(InvalidInputError, match="no reward column"):
        replay(log.assign(cost=0.25))
    with pytest.raises(InvalidInputError, match="from -1 to 0"):
        replay(log.assign(cost=0.25), cost_column="cost")


def test_export_of_the_previous_release_is_replayed():
    path = DATA_DIRECTORY / "export-format-1.csv"
    table, actual = pd.read_csv(path), replay(path, ["uniform", "thompson"], runs=1)
    assert table.eligible.str.fullmatch(r"#\w{12}").any() and "value" not in table
    assert actual.results[0].ctr == pytest.approx(table.reward.mean())
    assert actual.results[1].rounds > 0
