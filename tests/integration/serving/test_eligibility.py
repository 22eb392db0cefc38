"""Flights, values, shares, fallback ads, include and exclude, batches, segments and explain."""

import random

import pytest

from tests.support.timestamps import parse_timestamp


def collect_ad_ids(worker_pool, placement, request_count=8, **fields):
    return {worker_pool.choose_ad(placement, **fields)["ad_id"] for _ in range(request_count)}


def get_explanation(worker_pool, placement, field="reason", **query):
    response = worker_pool.http.get(
        f"/placements/{placement}/explain", params=query
    ).raise_for_status()
    return {ad["ad_id"]: ad[field] for ad in response.json()["ads"]}


def choose_batch(worker_pool, *slots, **fields):
    return worker_pool.http.post("/choose/batch", json={"slots": slots, **fields})


@pytest.mark.parametrize(
    ("starts_at", "ends_at", "start", "end"),
    [
        ("2031-03-01", "2031-03-31", "2031-02-28T23:00Z", "2031-03-31T22:00Z"),
        ("2031-03-01", "2031-03-01", "2031-02-28T23:00Z", "2031-03-01T23:00Z"),
        ("2031-03-01T09:00", "2031-07-01 09:00", "2031-03-01T08:00Z", "2031-07-01T07:00Z"),
        ("2031-03-01T09:00Z", "2031-03-01T09:00-03:00", "2031-03-01T09:00Z", "2031-03-01T12:00Z"),
    ],
)
def test_flight_uses_placement_time_zone(worker_pool, starts_at, ends_at, start, end):
    ads = {"a": {"starts_at": starts_at, "ends_at": ends_at}}
    placement = worker_pool.create_placement(ads, timezone="Europe/Paris")
    start, end = parse_timestamp(start), parse_timestamp(end)
    for time, reason in [
        (start - 1, "not_started"),
        (start, None),
        (end - 1, None),
        (end, "ended"),
    ]:
        worker_pool.set_clock(time)
        assert collect_ad_ids(worker_pool, placement, 4) == {None if reason else "a"}
        assert get_explanation(worker_pool, placement) == {"a": reason}


def test_click_after_flight_end_is_recorded(worker_pool):
    placement = worker_pool.create_placement({"a": {"ends_at": "2031-03-01T12:00"}})
    worker_pool.set_clock(parse_timestamp("2031-03-01T11:59Z"))
    decision = worker_pool.choose_ad(placement)
    worker_pool.set_clock(parse_timestamp("2031-03-01T12:01Z"))
    assert worker_pool.send_feedback(decision).json() == {"status": "recorded"}


@pytest.mark.parametrize(
    "policy", ["auto", "thompson", "ucb", "lcb", "kl-ucb", "etc:pulls=100", "epsilon-greedy"]
)
def test_policy_maximizes_value_times_ctr(worker_pool, policy):
    placement = worker_pool.create_placement(
        {"popular": {"value": 0.1}, "expensive": {"value": 2}}, policy=policy
    )
    rng, ctr = random.Random(1), {"popular": 0.8, "expensive": 0.4}

    async def simulate_visitor(post, _):
        decision = await post("/choose", {"placement": placement})
        if rng.random() < ctr[decision["ad_id"]]:
            await post("/feedback", {"decision_id": decision["decision_id"]})
        return decision["ad_id"]

    assert (
        worker_pool.run_concurrent_requests(simulate_visitor, 600, concurrency=16)[-200:].count(
            "expensive"
        )
        > 160
    )


def test_fallback_ads_are_served_only_without_other_ads(worker_pool):
    house = {"fallback": True, "value": 1000, "min_share": 0.2}
    placement = worker_pool.create_placement(
        {"paid": {"max_impressions": 9}, "h1": house, "h2": house}, policy="ucb"
    )
    assert collect_ad_ids(worker_pool, placement, 40, exclude=["paid"]) == {"h1", "h2"}
    assert collect_ad_ids(worker_pool, placement, 1, include=["h2"]) == {"h2"}
    first, second = choose_batch(worker_pool, *[{"placement": placement}] * 2).json()["decisions"]
    assert (first["ad_id"], first["probability"], second["ad_id"][0]) == ("paid", 1, "h")
    assert collect_ad_ids(worker_pool, placement, 8) == {"paid"}
    assert collect_ad_ids(worker_pool, placement, 4) <= {"h1", "h2"}


@pytest.mark.parametrize(
    ("fields", "ads"),
    [
        ({"include": ["a", "b", "paused", "unknown"]}, {"a", "b"}),
        ({"exclude": ["a", "unknown"]}, {"b", "c"}),
        ({"include": ["a", "b"], "exclude": ["b"]}, {"a"}),
        ({"include": []}, {None}),
        ({"exclude": []}, {"a", "b", "c"}),
        ({"exclude": ["a", "b", "c"]}, {None}),
    ],
)
def test_include_and_exclude_filter_ads(worker_pool, fields, ads):
    placement = worker_pool.create_placement(
        {"a": {}, "b": {}, "c": {}, "paused": {"paused": True}}, policy="ucb"
    )
    assert collect_ad_ids(worker_pool, placement, **fields) == ads
    query = {"placement": placement} | {name: ",".join(ids) for name, ids in fields.items()}
    assert {worker_pool.http.get("/choose", params=query).json()["ad_id"] for _ in range(8)} == ads


def test_batch_preserves_order_without_repeating_an_ad(worker_pool):
    top, side = worker_pool.create_placement(["a"]), worker_pool.create_placement(["a", "b", "c"])
    slots = [{"placement": side, "exclude": ["a"]}, {"placement": top}, *[{"placement": side}] * 2]
    decisions = choose_batch(worker_pool, *slots, exclude=["c"]).json()["decisions"]
    assert [decision["placement"] for decision in decisions] == [side, top, side, side]
    assert [decision["ad_id"] for decision in decisions] == ["b", "a", "a", None]
    assert worker_pool.send_feedback(decisions[2]).json() == {"status": "recorded"}
    assert worker_pool.get_counts(side, "clicks") == {"a": 1, "b": 0, "c": 0}


def test_failing_placement_does_not_fail_the_batch(worker_pool):
    placement = worker_pool.create_placement(["a"])
    failed, filled = choose_batch(
        worker_pool, {"placement": "gone"}, {"placement": placement}
    ).json()["decisions"]
    assert (failed["reason"], failed["code"], filled["ad_id"]) == (
        "unavailable",
        "unknown_placement",
        "a",
    )
    assert choose_batch(worker_pool, {"placement": "gone"}).status_code == 404


@pytest.mark.parametrize(
    ("slots", "extra_fields"), [(0, {}), (51, {}), (1, {"user": 7}), (1, {"placement": "x"})]
)
def test_malformed_batch_records_no_impression(worker_pool, slots, extra_fields):
    placement = worker_pool.create_placement(["a"])
    assert (
        choose_batch(worker_pool, *[{"placement": placement}] * slots, **extra_fields).status_code
        == 422
    )
    assert worker_pool.get_counts(placement) == {"a": 0}


def test_each_segment_learns_its_own_best_ad(worker_pool):
    placement = worker_pool.create_placement(
        ["a", "b", "c"], policy="etc:pulls=2", segments=["x", "y"]
    )
    best_ads = {"x": "a", "y": "b", None: "c"}
    for segment, best_ad in best_ads.items():
        for decision in [worker_pool.choose_ad(placement, segment=segment) for _ in range(6)]:
            worker_pool.send_feedback(decision, int(decision["ad_id"] == best_ad))
    for segment, best_ad in (best_ads | {"unlisted": "c"}).items():
        assert collect_ad_ids(worker_pool, placement, 4, segment=segment) == {best_ad}
    assert get_explanation(worker_pool, placement, "probability", segment="y") == {
        "a": 0,
        "b": 1,
        "c": 0,
    }
    stats = worker_pool.get_stats(placement)
    assert (stats["impressions"], stats["clicks"], list(stats["segments"])) == (34, 6, ["x", "y"])
    assert [ad["impressions"] for ad in stats["segments"]["y"]["ads"]] == [2, 6, 2]

    for segments, best_ad in [(["z", "y"], "c"), (["y", "x"], "a")]:
        worker_pool.http.patch(
            f"/placements/{placement}", json={"segments": segments}
        ).raise_for_status()
        assert collect_ad_ids(worker_pool, placement, 4, segment="x") == {best_ad}
        assert collect_ad_ids(worker_pool, placement, 4, segment="y") == {"b"}


def test_explain_reports_reasons_and_records_nothing(worker_pool):
    worker_pool.set_clock(parse_timestamp("2031-05-05T12:00Z"))
    ads = {
        "paused": {"paused": True, "ends_at": "2020-01-01"},
        "not_started": {"starts_at": "2031-05-06"},
        "ended": {"ends_at": "2031-05-04"},
        "max_impressions": {"max_impressions": 1},
        "daily_impressions": {"daily_impressions": 1},
        "frequency_cap": {"frequency_cap": {"impressions": 1, "per_s": 60}},
        "excluded": {},
        "fallback": {"fallback": True},
    }
    placement = worker_pool.create_placement(
        ads | {"not_included": {}, "a": {}, "b": {}}, policy="uniform"
    )
    for ad in ("max_impressions", "daily_impressions", "frequency_cap"):
        assert worker_pool.choose_ad(placement, include=[ad], user="ann")["ad_id"] == ad
    before = worker_pool.get_stats(placement)
    query = {"include": [*ads, "a", "b"], "exclude": "excluded"}
    expected_reasons = {ad: ad for ad in [*ads, "not_included"]}

    assert get_explanation(worker_pool, placement, user="ann", **query) == expected_reasons | {
        "a": None,
        "b": None,
    }
    probabilities = get_explanation(worker_pool, placement, "probability", user="ann", **query)
    assert probabilities == dict.fromkeys(expected_reasons, 0) | {"a": 0.5, "b": 0.5}
    assert get_explanation(worker_pool, placement, **query)["frequency_cap"] == "needs_user"
    assert get_explanation(worker_pool, placement, "eligible", user="bob", **query)["frequency_cap"]
    assert set(get_explanation(worker_pool, placement, user_agent="Googlebot/2.1").values()) == {
        "crawler"
    }
    assert worker_pool.get_stats(placement) == before
    assert worker_pool.choose_ad(placement, include=["frequency_cap"], user="bob")["ad_id"]


def test_explain_validates_key_and_query(worker_pool, browser_client):
    path = f"/placements/{worker_pool.create_placement([])}/explain"
    assert worker_pool.http.get(path).json()["ads"] == []
    assert browser_client.get(worker_pool.urls[0] + path).status_code == 401
    assert worker_pool.http.get(path + "?usr=ann").json()["detail"] == "usr: unknown field"
    assert worker_pool.http.get("/placements/gone/explain").status_code == 404


def test_min_shares_cannot_exceed_one_at_any_time(worker_pool):
    march = {"min_share": 0.6, "starts_at": "2031-03-01", "ends_at": "2031-03-31"}
    placement = worker_pool.create_placement(
        {"march": march, "b": {}}, holdout=0.1, policy="uniform"
    )

    def put_next_ad(**fields):
        return worker_pool.http.put(f"/placements/{placement}/ads/next", json=fields)

    assert "min_share" in put_next_ad(min_share=0.6, starts_at="2031-03-31").json()["detail"]
    assert put_next_ad(min_share=0.3, starts_at="2031-03-31").status_code == 200
    assert put_next_ad(min_share=0.9, starts_at="2031-04-01").status_code == 200
    assert put_next_ad(min_share=0.91).status_code == 422
    assert put_next_ad(starts_at=None).status_code == 422
    worker_pool.set_clock(parse_timestamp("2031-04-01T00:00Z"))
    probabilities = get_explanation(worker_pool, placement, "probability")
    assert probabilities == pytest.approx({"march": 0, "b": 0.1, "next": 0.9})


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ({"timezone": "Paris"}, "time zone"),
        ({"timezone": "../etc"}, "time zone"),
        ({"origins": ["news.example"]}, "https://"),
        ({"origins": ["https://news.example/sport"]}, "one host"),
        ({"origins": ["https://*.news.example"]}, "one host"),
        ({"origins": ["https://news.example:port"]}, "port"),
        ({"segments": ["two words"]}, "segments"),
        ({"holdout": 10}, "holdout"),
        ({"ads": {"a": {"url": "javascript:alert(1)"}}}, "https://"),
        ({"ads": {"a": {"url": "https://shop.example/\r\nx: y"}}}, "line breaks"),
        ({"ads": {"a": {"url": "https://shop .example/"}}}, "host"),
        ({"ads": {"a": {"url": "https://https://shop.example/"}}}, "host"),
        ({"ads": {"a": {"image": "data:image/svg+xml,<svg/>"}}}, "https://"),
        ({"ads": {"a": {"starts_at": "03/01/2031"}}}, "such as 2027-03-01"),
        ({"ads": {"a": {"starts_at": "2031-03-02", "ends_at": "2031-03-01"}}}, "after starts_at"),
        ({"ads": {"a": {"max_impressions": -5}}}, "max_impressions"),
        ({"ads": {"a": {"daily_cap": 5}}}, "daily_cap: unknown field"),
        ({"ads": {"a": {"frequency_cap": {"impressions": 3}}}}, "per_s"),
        ({"ads": {"a": {"value": 0}}}, "value"),
    ],
)
def test_invalid_setting_error_names_the_cause(worker_pool, patch, cause):
    response = worker_pool.http.put("/placements/rejected", json=patch)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text
    assert worker_pool.http.get("/placements/rejected").status_code == 404
