"""Reports over HTTP and from the CLI."""

import csv
import io
import json
import shutil
from datetime import date

import pytest

from adbandit.api.routes.reports import ReportResponse
from tests.support.paths import read_code_blocks
from tests.support.servers import ADMIN_KEY, run_cli, run_shell_script
from tests.support.traffic import NEXT_YEAR, generate_impressions, parse_timestamp

FORMULA = '=HYPERLINK("http://shop.example","Zoë, click")'


def read_report(worker_pool, placement, *columns, **query):
    response = worker_pool.http.get(f"/placements/{placement}/report", params=query)
    assert response.status_code == 200, response.text
    return [tuple(row[name] for name in columns) for row in response.json()["rows"]]


@pytest.fixture
def placement(worker_pool):
    """A placement at UTC-3 with traffic at 22:00 on 31 March, and 00:00 and 09:59 on 1 April."""
    ads = {"a": {"advertiser": "Acme", "value": 0.1}, "b": {"advertiser": "Acme", "value": 2}}
    placement = worker_pool.create_placement(
        ads | {"c": {"advertiser": FORMULA, "value": 1}}, timezone="America/Sao_Paulo"
    )
    for local_time, ad, impressions, clicks in [
        ("03-31T22:00", "a", 10, 3),
        ("04-01T00:00", "a", 5, 0),
        ("04-01T09:59", "b", 4, 1),
        ("04-01T09:59", "c", 1, 1),
    ]:
        worker_pool.set_clock(parse_timestamp(f"{local_time}-03:00"))
        generate_impressions(worker_pool, placement, ad, impressions, clicks)
    return placement


def test_periods_use_placement_time_zone(worker_pool, placement):
    def count_by_period(by):
        rows = read_report(worker_pool, placement, "period", "impressions", by=by, per="placement")
        return {period.removeprefix(f"{NEXT_YEAR}-"): impressions for period, impressions in rows}

    assert count_by_period("month") == {"03": 10, "04": 10}
    assert count_by_period("day") == {"03-31": 10, "04-01": 10}
    assert count_by_period("hour") == {
        "03-31T22:00:00-03:00": 10,
        "04-01T00:00:00-03:00": 5,
        "04-01T09:00:00-03:00": 5,
    }


def test_rows_are_summed_per_ad_and_per_advertiser(worker_pool, placement):
    metrics = "impressions", "clicks", "ctr", "earned"
    assert read_report(worker_pool, placement, "ad", *metrics, advertiser="Acme") == [
        ("a", 15, 3, 0.2, 0.3),
        ("b", 4, 1, 0.25, 2),
    ]
    by_advertiser = read_report(worker_pool, placement, "advertiser", *metrics, per="advertiser")
    assert by_advertiser == [(FORMULA, 1, 1, 1, 1), ("Acme", 19, 4, 4 / 19, 2.3)]


def test_until_is_inclusive_for_date_and_exclusive_for_hour(worker_pool, placement):
    def count_impressions(**bounds):
        bounds = {name: f"{NEXT_YEAR}-{text}" for name, text in bounds.items()}
        return sum(
            count for (count,) in read_report(worker_pool, placement, "impressions", **bounds)
        )

    assert count_impressions(until="03-31") == count_impressions(since="04-01", until="04-01") == 10
    assert count_impressions(since="03-31T23:00", until="04-01T09:00") == 5
    assert count_impressions(since="04-01T12:00Z") == 5
    assert count_impressions(since="04-02") == 0


def test_repeated_hour_at_end_of_daylight_saving_has_two_rows(worker_pool):
    placement = worker_pool.create_placement(["a"], timezone="Europe/Paris")
    sunday = next(day for day in range(25, 32) if date(NEXT_YEAR, 10, day).isoweekday() == 7)
    for hour in (0, 1):
        worker_pool.set_clock(parse_timestamp(f"10-{sunday}T0{hour}:30Z"))
        generate_impressions(worker_pool, placement, "a", 1)
    hours = [period[11:] for (period,) in read_report(worker_pool, placement, "period", by="hour")]
    assert hours == ["02:00:00+02:00", "02:00:00+01:00"]


def test_delayed_click_counts_on_impression_day_at_value_when_clicked(worker_pool):
    placement = worker_pool.create_placement({"a": {"value": 2}})
    worker_pool.set_clock(parse_timestamp("05-01T23:59Z"))
    decision = worker_pool.choose_ad(placement)
    worker_pool.set_clock(parse_timestamp("05-02T00:01Z"))
    worker_pool.send_feedback(decision, 0.5)
    worker_pool.http.post(decision["view_url"])
    worker_pool.http.patch(f"/placements/{placement}/ads/a", json={"value": 100})
    rows = read_report(
        worker_pool, placement, "period", "views", "clicks", "reward", "earned", by="day"
    )
    assert rows == [(f"{NEXT_YEAR}-05-01", 1, 1, 0.5, 1)]


def test_totals_persist_after_reset_and_delete_but_not_purge(worker_pool, placement):
    path = f"/placements/{placement}"
    worker_pool.http.post(f"{path}/reset")
    worker_pool.http.delete(f"{path}/ads/a")
    worker_pool.http.put(f"{path}/ads/a", json={"advertiser": "Acme"})
    generate_impressions(worker_pool, placement, "a", 2)
    worker_pool.http.delete(f"{path}/ads/b?purge=true")
    worker_pool.http.delete(path)
    for by in ("hour", "month"):
        rows = read_report(
            worker_pool, placement, "ad", "impressions", by=by, since=f"{NEXT_YEAR}-04-01"
        )
        assert sum(impressions for _, impressions in rows) == 8
    assert read_report(worker_pool, placement, "ad", "impressions") == [("a", 17), ("c", 1)]
    assert placement in {row["placement"] for row in worker_pool.http.get("/report").json()["rows"]}
    worker_pool.http.delete(f"{path}?purge=true")
    assert worker_pool.http.get(f"{path}/report").status_code == 404


def test_range_with_expired_hours_is_rejected(worker_pool, placement):
    worker_pool.set_clock(parse_timestamp("06-01T12:00Z"))
    generate_impressions(worker_pool, placement, "a", 1)
    assert read_report(worker_pool, placement, "impressions", by="hour") == [(1,)]
    assert read_report(worker_pool, placement, "impressions", per="placement") == [(21,)]
    response = worker_pool.http.get(
        f"/report?placement={placement}&by=hour&since={NEXT_YEAR}-03-01"
    )
    assert response.status_code == 422 and "kept for 35 days" in response.text


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("since=yesterday", "should be a date or time such as"),
        ("until=0001-01-01", "should be a date or time such as"),
        ("since=2027-02-02&until=2027-02-01", "until should come after since"),
        ("since=2027-02-02T09:30", "whole hours"),
        ("by=week", "by: "),
        ("advertizer=Acme", "advertizer: "),
        ("placement=no/such", "is not allowed"),
    ],
)
def test_invalid_query_returns_422_with_cause(worker_pool, query, cause):
    response = worker_pool.http.get(
        f"/report?placement={worker_pool.create_placement(['a'])}&{query}"
    )
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_cli_and_http_reports_match_and_escape_formulas(worker_pool, placement, tmp_path):
    arguments = ["report", placement, "--by", "day", "--redis", worker_pool.redis_url]
    output = run_cli(*arguments, "--json", "--out", tmp_path / "bill.csv").stdout
    path = f"/placements/{placement}/report?by=day"
    assert json.loads(output) == worker_pool.http.get(path).json()
    http_csv = worker_pool.http.get(f"{path}&format=csv").text
    file_csv = (tmp_path / "bill.csv").read_text("utf-8")
    rows = list(csv.DictReader(io.StringIO(http_csv)))
    assert rows == list(csv.DictReader(io.StringIO(file_csv)))
    assert [row["advertiser"] for row in rows] == ["Acme", "Acme", "Acme", f"'{FORMULA}"]
    total = run_cli(*arguments).stdout.splitlines()[-1]
    assert total.split() == ["total", "20", "0", "5", "25.00%", "5", "3.30", "0", "0.00"]


def test_empty_report_file_has_header(worker_pool, tmp_path):
    output_path = tmp_path / "bill.csv"
    run_cli(
        "report",
        worker_pool.create_placement([]),
        "--redis",
        worker_pool.redis_url,
        "--out",
        output_path,
    )
    assert output_path.read_text() == (
        "placement,ad,advertiser,impressions,views,clicks,ctr,reward,earned,"
        "conversions,conversion_value\n"
    )


def test_history_stays_with_advertiser_at_time_of_serving(worker_pool):
    placement = worker_pool.create_placement({"a": {"advertiser": "First", "value": 2}})

    def set_advertiser(advertiser):
        path = f"/placements/{placement}/ads/a"
        worker_pool.http.patch(path, json={"advertiser": advertiser}).raise_for_status()

    generate_impressions(worker_pool, placement, "a", 9, 2)
    earlier_decision = worker_pool.choose_ad(placement)
    set_advertiser("Second")
    generate_impressions(worker_pool, placement, "a", 4, 1)
    assert worker_pool.send_feedback(earlier_decision).json()["status"] == "recorded"
    set_advertiser("First")
    generate_impressions(worker_pool, placement, "a", 1)

    columns = "ad", "advertiser", "impressions", "clicks", "earned"
    first_row, second_row = ("a", "First", 11, 3, 6), ("a", "Second", 4, 1, 2)
    assert read_report(worker_pool, placement, *columns) == [first_row, second_row]
    assert read_report(worker_pool, placement, *columns, advertiser="Second") == [second_row]
    assert worker_pool.get_counts(placement) == {"a": 15}
    worker_pool.http.delete(f"/placements/{placement}/ads/a?purge=true")
    assert read_report(worker_pool, placement, *columns) == []


def test_only_an_explicit_value_earns_revenue(worker_pool):
    ads = {"house": {"fallback": True}, "one": {"value": 1}, "priced": {"value": 0.25}, "unset": {}}
    placement = worker_pool.create_placement(ads)
    for ad in ads:
        generate_impressions(worker_pool, placement, ad, 3, 2)
    assert read_report(worker_pool, placement, "ad", "clicks", "earned") == [
        ("house", 2, 0),
        ("one", 2, 2),
        ("priced", 2, 0.5),
        ("unset", 2, 0),
    ]


def test_advertiser_list_covers_all_placements_and_omits_purged_ads(worker_pool):
    names = ["listed-deleted", "Listed-live", "listed-purged"]
    for name in names:
        placement = worker_pool.create_placement({"a": {"advertiser": name}, "b": {}})
        if name != "Listed-live":
            is_purge = name == "listed-purged"
            worker_pool.http.delete(f"/placements/{placement}/ads/a", params={"purge": is_purge})
    advertisers = worker_pool.http.get("/advertisers").json()["advertisers"]
    assert [name for name in advertisers if name in names] == ["listed-deleted", "Listed-live"]
    assert all(advertisers)


def test_unknown_advertiser_is_an_error_with_a_suggestion(worker_pool, placement):
    response = worker_pool.http.get("/report?advertiser=acme")
    assert (response.status_code, response.json()["code"]) == (404, "unknown_advertiser")
    result = run_cli("report", "--advertiser", "acme", "--redis", worker_pool.redis_url)
    assert result.returncode != 0
    assert "there is no advertiser 'acme'; did you mean 'Acme'?" in result.stderr
    other_placement = worker_pool.create_placement(["a"])
    assert read_report(worker_pool, other_placement, "ad", advertiser="Acme") == []


def test_invalid_date_prints_error_message(worker_pool):
    result = run_cli("report", "--since", "yesterday", "--redis", worker_pool.redis_url)
    assert result.returncode != 0
    assert "since: should be a date" in result.stderr and "'yesterday'" in result.stderr


@pytest.mark.parametrize("query", ["", "by=day&per=advertiser", "by=hour&per=placement"])
def test_response_matches_its_openapi_model(worker_pool, placement, query):
    response = worker_pool.http.get(f"/placements/{placement}/report?{query}")
    assert response.json()["rows"]
    model = ReportResponse.model_validate_json(response.content, strict=True)
    assert model.model_dump() == response.json()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_documented_examples_run(worker_pool, tmp_path):
    worker_pool.http.put("/placements/sidebar", json={"ads": {"sale": {"advertiser": "Acme"}}})
    worker_pool.choose_ad("sidebar")
    output = run_shell_script(
        read_code_blocks("docs/reference/reports.md", "sh")[0],
        tmp_path,
        ADBANDIT_REDIS=worker_pool.redis_url,
        URL=worker_pool.urls[0],
        KEY=ADMIN_KEY,
    )
    assert ",sidebar,sale,Acme,1,0,0," in output
    assert ",sidebar,Acme,1,0,0," in (tmp_path / "acme.csv").read_text()
