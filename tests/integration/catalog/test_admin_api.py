"""The admin API."""

import asyncio

import httpx
import pytest

from tests.support.servers import ADMIN_HEADERS


def test_omitted_field_is_kept_and_null_clears(worker_pool):
    ads = {"a": {"title": "A", "text": "words", "paused": True}, "b": {}}
    url = "/placements/" + worker_pool.create_placement(ads, policy="uniform", reward_window_s=60)
    patch = {"reward_window_s": None, "ads": {"a": {"text": None}}}
    resource = worker_pool.http.put(url, json=patch).json()
    assert (resource["policy"], resource["reward_window_s"]) == ({"name": "uniform"}, 86_400)
    assert list(resource["ads"]) == ["a", "b"]
    assert (resource["ads"]["a"]["title"], resource["ads"]["a"]["paused"]) == ("A", True)
    assert "text" not in resource["ads"]["a"]


@pytest.mark.parametrize("path", ["", "/ads/a"])
def test_get_response_is_a_valid_put_body(worker_pool, path):
    url = (
        "/placements/" + worker_pool.create_placement({"a": {"url": "https://shop.example"}}) + path
    )
    resource = worker_pool.http.get(url).json()
    assert worker_pool.http.put(url, json=resource).json() == resource


def test_patch_only_updates(worker_pool):
    placement = worker_pool.create_placement("a")
    assert worker_pool.http.patch("/placements/nowhere").json()["code"] == "unknown_placement"
    assert worker_pool.http.put("/placements/nowhere/ads/a").json()["code"] == "unknown_placement"
    assert worker_pool.http.patch(f"/placements/{placement}/ads/b").json()["code"] == "unknown_ad"


def test_edit_applies_on_every_worker_immediately_and_keeps_the_counts(worker_pool):
    placement = worker_pool.create_placement("a")
    for revision in range(6):
        for _ in range(4):
            worker_pool.choose_ad(placement)
        ad = {"title": f'<b>{revision}"', "data": {"n": [revision]}}
        worker_pool.http.patch(f"/placements/{placement}/ads/a", json=ad)
        assert [worker_pool.choose_ad(placement)["creative"] for _ in range(4)] == [ad] * 4
    worker_pool.http.patch(f"/placements/{placement}/ads/a", json={"paused": True})
    for _ in range(4):
        assert worker_pool.choose_ad(placement) == {
            "decision_id": None,
            "placement": placement,
            "ad_id": None,
            "campaign": None,
            "reason": "no_eligible_ad",
        }
    assert worker_pool.get_counts(placement) == {"a": 48}


@pytest.mark.parametrize("policy", ["auto", "thompson", "ucb", "greedy"])
def test_placement_without_ads_serves_every_endpoint(worker_pool, policy):
    placement = worker_pool.create_placement([], policy=policy)
    assert worker_pool.choose_ad(placement)["reason"] == "no_eligible_ad"
    assert worker_pool.get_stats(placement)["ads"] == []
    assert worker_pool.http.get(f"/placements/{placement}/explain").json()["ads"] == []


@pytest.mark.anyio
async def test_concurrent_edits_on_several_workers_are_all_saved(worker_pool):
    placement = worker_pool.create_placement([])
    async with httpx.AsyncClient(headers=ADMIN_HEADERS, timeout=30) as client:
        urls = [f"{worker_pool.urls[i % 4]}/placements/{placement}/ads/ad{i}" for i in range(80)]
        responses = await asyncio.gather(*map(client.put, urls))
    assert {response.status_code for response in responses} == {200}
    assert len(worker_pool.get_counts(placement)) == 80


@pytest.mark.parametrize(
    ("patch", "expected_text"),
    [
        ({"policy": "best"}, "ucb"),
        ({"policy": "etc"}, "pulls or horizon"),
        ({"policy": {"name": "ucb", "delta": 2}}, "delta"),
        ({"policy": {"name": "etc", "pulls": "5"}}, "pulls"),
        ({"policy": 3}, "policy"),
        ({"timezone": "a/" * 600 + "b"}, "timezone"),
        ({"polcy": None}, "polcy"),
        ({"ads": {"b": {}, "c": {"url": "javascript:alert(1)"}}}, 'ad "c": url'),
        ({"ads": {"b": {"text": "x" * 20_000}}}, "16,384"),
        ({"ads": {"-b": {}}}, "-b"),
        ({"ads": {"a": None}}, "DELETE"),
        ({"ads": ["b"]}, "ads"),
    ],
)
def test_invalid_edit_names_its_cause_and_changes_nothing(worker_pool, patch, expected_text):
    url = "/placements/" + worker_pool.create_placement("a")
    before, response = worker_pool.http.get(url).json(), worker_pool.http.put(url, json=patch)
    assert response.status_code == 422
    assert expected_text in response.json()["detail"]
    assert worker_pool.http.get(url).json() == before


def test_deleted_placement_is_neither_listed_nor_served(worker_pool):
    placement = worker_pool.create_placement("a")

    def list_names():
        return [
            summary["placement"]
            for summary in worker_pool.http.get("/placements").json()["placements"]
        ]

    assert placement in list_names()
    for _ in range(4):
        worker_pool.choose_ad(placement)
    worker_pool.http.delete(f"/placements/{placement}")
    assert placement not in list_names()
    assert {
        client.get(f"/choose?placement={placement}").status_code for client in worker_pool.clients
    } == {404}


def test_placement_size_limit_is_freed_by_deleting_ads(worker_pool):
    def build_patch(prefix, count):
        return {"ads": {f"{prefix}{i}": {"text": "x" * 16_000} for i in range(count)}}

    url = "/placements/" + worker_pool.create_placement([])
    for prefix in "ab":
        worker_pool.http.put(url, json=build_patch(prefix, 1000)).raise_for_status()
    assert "bytes of ads" in worker_pool.http.put(url, json=build_patch("c", 90)).json()["detail"]
    for i in range(20):
        worker_pool.http.delete(f"{url}/ads/a{i}")
    assert worker_pool.http.put(url, json=build_patch("c", 90)).status_code == 200
    worker_pool.http.delete(url)


@pytest.mark.parametrize(
    ("path", "patch"), [("", {"holdout": 0.5}), ("/ads/a", {"data": {"key": None}})]
)
def test_stale_etag_is_rejected(worker_pool, path, patch):
    url = "/placements/" + worker_pool.create_placement("a") + path
    original_etag = worker_pool.http.get(url).headers["etag"]
    assert worker_pool.http.put(url, headers={"if-none-match": "*"}).status_code == 412
    updated = worker_pool.http.patch(url, json=patch, headers={"if-match": original_etag})
    assert patch.items() <= updated.json().items()
    assert updated.headers["etag"] == worker_pool.http.get(url).headers["etag"] != original_etag
    for method in ("PUT", "PATCH", "DELETE"):
        response = worker_pool.http.request(method, url, headers={"if-match": original_etag})
        assert (response.status_code, response.json()["code"]) == (412, "precondition_failed")
    etag_list = f'"other", W/{updated.headers["etag"]}'
    assert worker_pool.http.delete(url, headers={"if-match": etag_list}).status_code == 200
    assert worker_pool.http.put(url, headers={"if-match": "*"}).status_code == 412
    assert worker_pool.http.put(url, headers={"if-none-match": "*"}).status_code == 200


def test_etag_covers_only_the_resources_own_settings(worker_pool):
    placement = worker_pool.create_placement("ab")
    urls = [f"/placements/{placement}", f"/placements/{placement}/ads/a"]
    etags = [worker_pool.http.get(url).headers["etag"] for url in urls]
    worker_pool.choose_ad(placement)
    worker_pool.http.patch(f"/placements/{placement}/ads/b", json={"paused": True})
    assert [worker_pool.http.get(url).headers["etag"] for url in urls] == etags


@pytest.mark.anyio
async def test_exactly_one_concurrent_conditional_edit_succeeds(worker_pool):
    path = f"/placements/{worker_pool.create_placement([])}/ads/a"
    async with httpx.AsyncClient(headers=ADMIN_HEADERS, timeout=30) as client:
        headers = {"if-none-match": "*"}
        for field in ("title", "text"):
            responses = await asyncio.gather(
                *(
                    client.put(url + path, json={field: str(index)}, headers=headers)
                    for index, url in enumerate(worker_pool.urls * 4)
                )
            )
            assert sorted(response.status_code for response in responses) == [200] + [412] * 15
            winner = next(response for response in responses if response.is_success)
            assert worker_pool.http.get(path).json() == winner.json()
            headers = {"if-match": winner.headers["etag"]}


def test_totals_stay_with_the_advertiser_at_the_time_of_serving(worker_pool, browser_client):
    placement = worker_pool.create_placement({"a": {"url": "https://shop.example/old"}})
    ad_url = f"/placements/{placement}/ads/a"

    def get_impressions_by_advertiser():
        report = worker_pool.http.get(f"/placements/{placement}/report?per=advertiser").json()
        return {row["advertiser"]: row["impressions"] for row in report["rows"]}

    first_decision = worker_pool.choose_ad(placement)
    for advertiser, impression_count in (("Acme", 2), ("Beta", 3), ("Acme", 4)):
        worker_pool.http.patch(ad_url, json={"advertiser": advertiser}).raise_for_status()
        for _ in range(impression_count):
            worker_pool.choose_ad(placement)
    worker_pool.http.patch(ad_url, json={"url": "https://shop.example/new"})
    assert get_impressions_by_advertiser() == {None: 1, "Acme": 6, "Beta": 3}
    assert worker_pool.get_counts(placement) == {"a": 10}

    worker_pool.http.delete(ad_url + "?purge=true").raise_for_status()
    assert get_impressions_by_advertiser() == {}
    location = browser_client.get(first_decision["click_url"]).headers["location"]
    assert location == "https://shop.example/new"
