"""Ad reports and logs are converted into simulation scenarios."""

import json
from pathlib import Path

import pandas as pd
import pytest

from adbandit.errors import InvalidInputError
from adbandit.offline.io.log_schema import LogOptions
from adbandit.offline.io.observed_scenario import read_observed_scenario
from tests.support.servers import run_cli

DATA_DIRECTORY = Path(__file__).parent / "data"
HEADER = "Status,Ad,Impressions,Clicks\n"
AD_ROWS = "on,Total Gym,2000,40\non,All Stars,3000,90\n"
EXPECTED_FIELDS = {"rounds": 5000, "ctr": [0.02, 0.03]}


@pytest.fixture
def read_report(tmp_path):
    def read_report(content):
        (tmp_path / "report.csv").write_text(content)
        return read_observed_scenario(tmp_path / "report.csv")

    return read_report


def test_report_rows_are_summed_by_ad(read_report):
    fields, ads, notes = read_report(
        "Ad;Impressions;Clicks\n007;12.000;1.200\nb;500;4\nnew;0;0\nb;500;1\nTotal;13.000;1.205\n"
    )
    assert (ads, fields) == (["007", "b"], {"ctr": [0.1, 0.005], "rounds": 13_000})
    assert "1 of 2" in notes[-1] and "b (5 in 1,000)" in notes[-1]


def test_log_rows_are_summed_by_ad():
    log = pd.DataFrame({"ad": list("babbab"), "reward": [1, 0, 0, 0, 1, 0]})
    assert read_observed_scenario(log)[:2] == ({"rounds": 6, "ctr": [0.25, 0.5]}, ["b", "a"])


def test_report_can_start_with_many_single_impressions(read_report):
    observed = read_report("ad,impressions,clicks\n" + "a,1,0\n" * 200 + "a,800,1\n")
    assert observed.fields["ctr"] == [0.001]


def test_several_placements_require_a_selection(read_report):
    with pytest.raises(InvalidInputError, match="`placement`"):
        read_report("test,ad,impressions,clicks\nx,a,10,1\ny,a,10,1\n")


def test_clicks_are_checked_against_each_ad_total(read_report):
    late_clicks = "ad,impressions,clicks\na,100,1\na,0,3\n"
    assert read_report(late_clicks).fields["ctr"] == [0.04]
    with pytest.raises(InvalidInputError, match=r"'b' has 11 clicks .* 10 impressions"):
        read_report(late_clicks + "b,10,11\n")
    with pytest.raises(InvalidInputError, match=r"line 4.*clicks must be a count"):
        read_report(late_clicks + "b,10,many\n")


@pytest.mark.parametrize(
    ("name", "ad_column", "summary_text"),
    [
        ("totals-dashes-in-total-row.csv", "Headline", "Total -- 130 5000"),
        ("totals-total-in-first-column.csv", None, "Total: Account"),
        ("totals-utf16.csv", None, ""),
    ],
)
def test_google_ads_report_is_read(name, ad_column, summary_text):
    observed = read_observed_scenario(DATA_DIRECTORY / name, LogOptions(ad_column=ad_column))
    assert (observed.ads, observed.fields) == (["Warm socks", "Dry boots"], EXPECTED_FIELDS)
    assert summary_text in observed.notes[-1]


def test_link_clicks_take_precedence_and_columns_are_reported(read_report):
    observed = read_observed_scenario(DATA_DIRECTORY / "totals-conversions-before-link-clicks.csv")
    assert observed.fields["ctr"] == [0.045, 0.01]
    assert 'reward = "Link clicks"' in observed.notes[0]
    observed = read_report("Ad name,Impressions,Conversions,Clicks (all),Cost\na,100,1,20,3.5\n")
    assert observed.fields["ctr"] == [0.2]


def test_blank_count_is_zero():
    observed = read_observed_scenario(DATA_DIRECTORY / "totals-blank-clicks.csv")
    assert observed.fields == {"rounds": 5012, "ctr": [0.02, 0.03, 0]}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "labels",
    [
        ",",
        "Total, --",
        ",Total: account",
        ",Results from 2 ads",
        "Grand Total,x",
        ",All ads",
        ",合計",
    ],
)
def test_grand_total_is_left_out(read_report, labels, is_first):
    summary = f"{labels},5000,130\n"
    observed = read_report(HEADER + (summary + AD_ROWS if is_first else AD_ROWS + summary))
    assert (observed.ads, observed.fields) == (["Total Gym", "All Stars"], EXPECTED_FIELDS)
    assert "5000 130" in observed.notes[-1]


def test_subtotals_are_left_out(read_report):
    observed = read_report(
        "Ad,Day,Impressions,Clicks\na,Mon,500,10\na,Tue,1500,30\na,Total,2000,40\n"
        "b,Mon,3000,90\nb Total,,3000,90\nGrand Total,,5000,130\nTotal: Video,,0,0\n"
    )
    assert (observed.ads, observed.fields) == (["a", "b"], EXPECTED_FIELDS)


def test_subtotals_above_their_rows_are_left_out(read_report):
    observed = read_report(
        "Ad,Day,Impressions,Clicks\na,All,2000,40\na,Mon,500,10\na,Tue,1500,30\n"
        "b,All,3000,90\nb,Mon,1000,10\nb,Tue,2000,80\n"
    )
    assert (observed.ads, observed.fields) == (["a", "b"], EXPECTED_FIELDS)


def test_footnote_is_ignored_but_truncated_row_is_an_error(read_report):
    footnote = '\n"© 2026 Example, Inc. All rights reserved."\n'
    assert read_report(HEADER + AD_ROWS + footnote).fields == EXPECTED_FIELDS
    with pytest.raises(InvalidInputError, match="line 4: the row has too few cells"):
        read_report(HEADER + AD_ROWS + "on,c,10")


@pytest.mark.parametrize(
    "rows",
    [
        "on,a,100,1\non,b,200,2\non,c,300,3\n",
        "on,a,100,1\non,Total Gym,100,1\non,c,400,3\n",
        "Total,a,100,1\nTotal,b,200,3\nShell,c,300,3\n",
    ],
)
def test_ads_that_resemble_totals_are_kept(read_report, rows):
    observed = read_report(HEADER + rows)
    assert (len(observed.ads), observed.fields["rounds"]) == (3, 600)


def test_simulation_keeps_segments_and_values(tmp_path):
    (tmp_path / "report.csv").write_text(
        "segment,ad,impressions,clicks,value\n"
        "mobile,a,1500,300,1\nmobile,b,1500,75,2\n,a,500,25,1\n,b,500,100,2\n"
    )
    arguments = "--from-totals", tmp_path / "report.csv", "--policy=uniform", "--json", "--seed=1"
    actual = json.loads(run_cli("simulate", *arguments).stdout)
    assert actual["value"] == [1, 2]
    assert actual["segments"]["mobile"] == {"share": 3000, "ctr": [0.2, 0.05]}
    # Half of each segment gets the worse ad: 1,500 × (0.2 − 0.1) + 500 × (0.4 − 0.05).
    assert actual["results"][0]["regret"] == pytest.approx(325, rel=0.02)
