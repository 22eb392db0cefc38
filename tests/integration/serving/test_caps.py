"""Impression caps are exact with four concurrent workers, in the placement's time zone."""

import random
from collections import Counter, defaultdict

import pytest
import redis

from tests.support.timestamps import parse_timestamp

POLICIES = ["auto", "thompson", "ucb", "lcb", "kl-ucb", "etc:pulls=40", "greedy"]
POLICIES += ["epsilon-greedy", "uniform"]


def choose_ad_ids(worker_pool, placement, request_count, **fields):
    return [worker_pool.choose_ad(placement, **fields)["ad_id"] for _ in range(request_count)]


def request_pages(
    worker_pool,
    placement,
    request_count,
    get_slot_count=lambda index: 1,
    get_fields=lambda index: {},
):
    """Send concurrent requests, and return the ad ids of each page."""

    async def request_page(post, index):
        if get_slot_count(index) == 1:
            return [(await post("/choose", {"placement": placement, **get_fields(index)}))["ad_id"]]
        body = {"slots": [{"placement": placement}] * get_slot_count(index), **get_fields(index)}
        return [decision["ad_id"] for decision in (await post("/choose/batch", body))["decisions"]]

    return worker_pool.run_concurrent_requests(request_page, request_count)


def count_ads(pages):
    return Counter(ad for page in pages for ad in page if ad)


def test_cap_is_exact_under_concurrent_requests(worker_pool):
    placement = worker_pool.create_placement({"a": {"max_impressions": 10}})
    assert (
        count_ads(request_pages(worker_pool, placement, 100))
        == worker_pool.get_counts(placement)
        == {"a": 10}
    )
    assert worker_pool.choose_ad(placement) == {
        "decision_id": None,
        "placement": placement,
        "ad_id": None,
        "campaign": None,
        "reason": "no_eligible_ad",
    }


@pytest.mark.parametrize(
    "get_slot_count", [lambda index: 1, lambda index: 1 + index % 3], ids=["single", "batches"]
)
@pytest.mark.parametrize("policy", POLICIES)
def test_every_cap_is_reached_exactly(worker_pool, policy, get_slot_count):
    worker_pool.set_clock(parse_timestamp("2031-05-05T12:00Z"))
    ads = {
        "none": {"max_impressions": 0},
        "one": {"max_impressions": 1},
        "total": {"max_impressions": 137},
        "daily": {"daily_impressions": 61},
        "total-first": {"max_impressions": 33, "daily_impressions": 34},
        "daily-first": {"max_impressions": 91, "daily_impressions": 90},
        "house": {"max_impressions": 25, "fallback": True},
    }
    caps = {"one": 1, "total": 137, "daily": 61, "total-first": 33, "daily-first": 90, "house": 25}
    placement = worker_pool.create_placement(ads, policy=policy, segments=["x", "y"])

    pages = request_pages(
        worker_pool,
        placement,
        500,
        get_slot_count,
        lambda index: {"segment": "xyzz"[index // 4 % 4]},
    )

    assert count_ads(pages) == caps
    assert worker_pool.get_counts(placement) == caps | {"none": 0}
    assert all(max(count_ads([page]).values(), default=1) == 1 for page in pages)


@pytest.mark.parametrize("policy", ["auto", "ucb", "etc:pulls=40"])
def test_caps_are_exact_with_min_share_and_holdout(worker_pool, policy):
    ads = {"a": {"max_impressions": 70, "min_share": 0.5}, "b": {"max_impressions": 45}}
    placement = worker_pool.create_placement(
        ads | {"house": {"fallback": True}}, policy=policy, holdout=0.2
    )
    assert count_ads(request_pages(worker_pool, placement, 400)) == {"a": 70, "b": 45, "house": 285}


def test_stale_worker_does_not_exceed_cap(worker_pool):
    ads = {f"ad{index}": {"max_impressions": 4200} for index in range(2)}
    placement = worker_pool.create_placement(ads, policy="auto")
    stale_worker, busy_worker = worker_pool.clients[:2]
    body = {"slots": [{"placement": placement}] * 2}
    stale_worker.post("/choose/batch", json=body)
    urls, worker_pool.urls = worker_pool.urls, [str(busy_worker.base_url)]
    try:
        request_pages(worker_pool, placement, 4199, lambda index: 2)
    finally:
        worker_pool.urls = urls
    assert stale_worker.post("/choose", json={"placement": placement}).json()["ad_id"] is None
    assert worker_pool.get_counts(placement) == dict.fromkeys(ads, 4200)


@pytest.mark.parametrize("policy", POLICIES)
def test_frequency_caps_are_exact_across_workers(worker_pool, policy):
    caps = {"once": 1, "thrice": 3, "often": 7}
    ads = {
        ad: {"frequency_cap": {"impressions": limit, "per_s": 3600}} for ad, limit in caps.items()
    }
    placement = worker_pool.create_placement(ads | {"house": {"fallback": True}}, policy=policy)
    users = [f"user{index}" for index in range(20) for _ in range(15)]
    random.Random(1).shuffle(users)

    pages = request_pages(
        worker_pool,
        placement,
        len(users),
        lambda index: 1 + index % 2,
        lambda index: {"user": users[index]},
    )

    impressions_by_user = defaultdict(Counter)
    for user, page in zip(users, pages, strict=True):
        impressions_by_user[user].update(ad for ad in page if ad in caps)
    assert impressions_by_user == dict.fromkeys(users, caps)
    assert worker_pool.get_counts(placement) == count_ads(pages)


def test_frequency_cap_and_lifetime_cap_both_apply(worker_pool):
    cap = {"frequency_cap": {"impressions": 2, "per_s": 3600}, "max_impressions": 75}
    placement = worker_pool.create_placement({"a": cap})
    pages = request_pages(
        worker_pool, placement, 300, get_fields=lambda index: {"user": str(index // 6)}
    )
    assert count_ads(pages) == {"a": 75}
    assert (
        max(Counter(index // 6 for index, page in enumerate(pages) if page == ["a"]).values()) == 2
    )


def test_frequency_cap_uses_a_sliding_window(worker_pool):
    placement = worker_pool.create_placement(
        {"a": {"frequency_cap": {"impressions": 2, "per_s": 100}}}
    )
    expected = {0: "a", 60: "a", 99: None, 100: "a", 159: None, 160: "a", 161: None, 400: "a"}
    for second, ad in expected.items():
        worker_pool.set_clock(parse_timestamp("2031-01-01T00:00Z") + second)
        assert worker_pool.choose_ad(placement, user="ann")["ad_id"] == ad, second


def test_frequency_capped_ad_requires_a_user(worker_pool):
    placement = worker_pool.create_placement(
        {"a": {"frequency_cap": {"impressions": 9, "per_s": 100}}}
    )
    assert [choose_ad_ids(worker_pool, placement, 1, user=user) for user in (None, "", "ann")] == [
        [None],
        [None],
        ["a"],
    ]


def test_user_is_stored_only_as_an_expiring_hash(worker_pool):
    ads, user = {"a": {"frequency_cap": {"impressions": 2, "per_s": 500}}}, "ann@example.org"
    hashes = set()
    with redis.Redis.from_url(worker_pool.redis_url, protocol=2) as store:
        store.config_set("rdbcompression", "no")
        for placement in (worker_pool.create_placement(ads), worker_pool.create_placement(ads)):
            assert user not in str(worker_pool.choose_ad(placement, user=user))
            keys = store.keys(f"*{{{placement}}}*")
            assert not any(user.encode() in key + store.dump(key) for key in keys)
            [key] = [key for key in keys if b":user:" in key]
            assert 400 < store.ttl(key) <= 501
            hashes.add(key.rpartition(b":")[2])
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("zone", "start", "end"),
    [
        ("UTC", "2031-06-01T00:00Z", "2031-06-02T00:00Z"),
        ("America/Sao_Paulo", "2031-06-01T03:00Z", "2031-06-02T03:00Z"),
        ("Asia/Kathmandu", "2031-05-31T18:15Z", "2031-06-01T18:15Z"),
        ("Europe/Paris", "2031-03-29T23:00Z", "2031-03-30T22:00Z"),  # 23 hours
        ("Europe/Paris", "2031-10-25T22:00Z", "2031-10-26T23:00Z"),  # 25 hours
        ("America/Havana", "2031-03-09T05:00Z", "2031-03-10T04:00Z"),  # no midnight
        ("America/Havana", "2031-11-02T04:00Z", "2031-11-03T05:00Z"),  # two midnights
    ],
)
def test_daily_cap_resets_at_local_midnight(worker_pool, zone, start, end):
    placement = worker_pool.create_placement({"a": {"daily_impressions": 3}}, timezone=zone)
    start, end = parse_timestamp(start), parse_timestamp(end)
    steps = [(start - 1, 3), (start, 3), (start + 3600, 0), (end - 7200, 0), (end - 0.5, 0)]
    for time, expected_count in [*steps, (end, 3), (end + 3 * 86_400, 3)]:
        worker_pool.set_clock(time)
        assert choose_ad_ids(worker_pool, placement, 4).count("a") == expected_count, time


def test_daily_cap_is_exact_across_midnight_under_load(worker_pool):
    placement = worker_pool.create_placement({"a": {"daily_impressions": 150}}, segments=["x"])
    worker_pool.set_clock(parse_timestamp("2031-06-01T23:59:59Z"))

    def get_fields(index):
        if index == 400:
            worker_pool.set_clock(parse_timestamp("2031-06-02T00:00:00Z"))
        return {"segment": "xy"[index // 4 % 2]}

    assert count_ads(request_pages(worker_pool, placement, 800, get_fields=get_fields)) == {
        "a": 300
    }


def test_clock_step_back_does_not_refill_daily_cap(worker_pool):
    placement = worker_pool.create_placement({"a": {"daily_impressions": 2}})
    for time, expected_count in [
        ("01T23:59:59", 2),
        ("02T00:00:01", 2),
        ("01T23:59:59", 0),
        ("02T01", 0),
    ]:
        worker_pool.set_clock(parse_timestamp(f"2031-06-{time}Z"))
        assert choose_ad_ids(worker_pool, placement, 4).count("a") == expected_count


@pytest.mark.parametrize(
    "cap",
    [
        lambda limit: {"max_impressions": limit},
        lambda limit: {"daily_impressions": limit},
        lambda limit: {"frequency_cap": {"impressions": limit, "per_s": 600}},
    ],
    ids=["total", "daily", "frequency"],
)
def test_cap_usage_survives_resets_and_edits(worker_pool, cap):
    worker_pool.set_clock(parse_timestamp("2031-05-05T12:00Z"))
    placement = worker_pool.create_placement({"a": cap(3)})
    path = f"/placements/{placement}"
    assert choose_ad_ids(worker_pool, placement, 2, user="ann") == ["a", "a"]
    worker_pool.http.post(f"{path}/reset?purge=true").raise_for_status()
    worker_pool.http.patch(path, json={"policy": "etc:pulls=5"}).raise_for_status()
    assert choose_ad_ids(worker_pool, placement, 4, user="ann") == ["a", None, None, None]
    worker_pool.http.patch(f"{path}/ads/a", json=cap(5)).raise_for_status()
    assert choose_ad_ids(worker_pool, placement, 4, user="ann") == ["a", "a", None, None]
    worker_pool.http.patch(f"{path}/ads/a", json=cap(1)).raise_for_status()
    assert choose_ad_ids(worker_pool, placement, 4, user="ann") == [None] * 4
    assert choose_ad_ids(
        worker_pool, worker_pool.create_placement({"a": cap(1)}), 2, user="ann"
    ) == [
        "a",
        None,
    ]
