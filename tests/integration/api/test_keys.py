"""Stored API keys, rotation of the signing secret, and erasure of a user."""

import csv
import json
import time
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.servers import RedisServer, run_cli, wait_until
from tests.support.worker_pool import WorkerPool


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def pool(redis):
    with WorkerPool(redis.url, size=2) as pool:
        yield pool


def create_key(pool, role, **fields):
    return pool.http.post("/keys", json={"role": role, **fields}).raise_for_status().json()


def get_statuses(pool, key, path="/placements"):
    """Return the set of statuses that the workers give to `key`."""
    headers = {"authorization": f"Bearer {key['key']}"}
    return {client.get(path, headers=headers).status_code for client in pool.clients}


def run_on_store(pool, *arguments):
    result = run_cli(*arguments, "--redis", pool.redis_url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_key_works_on_every_worker_until_it_is_revoked(pool, redis):
    key = json.loads(run_on_store(pool, "key", "create", "--role=read", "--json"))
    wait_until(lambda: get_statuses(pool, key) == {200})
    listing = pool.http.get("/keys").text
    assert key["id"] in listing and key["key"] not in listing
    assert key["key"] not in str(redis.client.hgetall("adbandit:store"))
    run_on_store(pool, "key", "revoke", key["id"])
    wait_until(lambda: get_statuses(pool, key) == {401})
    assert pool.http.delete(f"/keys/{key['id']}").json()["code"] == "unknown_key"


def test_change_applies_at_once_on_the_worker_that_made_it(pool):
    http = pool.http
    key = http.post("/keys", json={"role": "serving"}).json()
    path = f"/choose?placement={pool.create_placement('a')}"
    headers = {"authorization": f"Bearer {key['key']}"}
    assert http.get(path, headers=headers | {"via": "1.1 proxy"}).status_code == 200
    http.delete(f"/keys/{key['id']}").raise_for_status()
    assert http.get(path, headers=headers).status_code == 401  # although the request is private


def test_key_expires(pool):
    expires_at = datetime.now(UTC) + timedelta(seconds=4)
    http = pool.http
    key = http.post("/keys", json={"role": "read", "expires_at": expires_at.isoformat()}).json()
    assert http.get("/keys", headers={"authorization": f"Bearer {key['key']}"}).status_code == 200
    wait_until(lambda: get_statuses(pool, key) == {401})
    assert datetime.now(UTC) >= expires_at


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"role": "report"}, "needs an advertiser"),
        ({"role": "read", "advertiser": "Acme"}, "no other role"),
        ({"role": "owner"}, "'owner'"),
        ({"role": "read", "expires_at": "2020-01-01"}, "expires_at: should be in the future"),
    ],
)
def test_invalid_key_request_gets_422(pool, fields, expected_text):
    response = pool.http.post("/keys", json=fields)
    assert response.status_code == 422 and expected_text in response.json()["detail"]


def test_backup_carries_keys_but_restore_reactivates_none(pool, redis_server, tmp_path):
    pool.create_placement("a")
    key, backup_path = create_key(pool, "read"), tmp_path / "backup"
    run_on_store(pool, "backup", backup_path)
    for expected_count in (1, 0):
        assert (
            run_cli("restore", backup_path, "--force", "--redis", redis_server.url).returncode == 0
        )
        assert (
            run_cli("key", "list", "--redis", redis_server.url).stdout.count(key["id"])
            == expected_count
        )
        run_cli("key", "revoke", key["id"], "--redis", redis_server.url)


def test_rotation_keeps_issued_links_exported_ids_and_frequency_caps(redis_server, tmp_path):
    with WorkerPool(redis_server.url, size=1) as pool:
        capped_ad = {"frequency_cap": {"impressions": 1, "per_s": 3600}}
        placement = pool.create_placement({"a": capped_ad})
        before = pool.choose_ad(placement, user="ann")
        for _ in range(2):
            pool.http.post("/keys/rotate-signing-secret").raise_for_status()
        pool.set_clock(time.time() + 120)
        after = pool.choose_ad(placement, user="bob")
        assert pool.choose_ad(placement, user="ann")["ad_id"] is None
        for decision in (before, after):
            assert pool.send_feedback(decision).json() == {"status": "recorded"}

        run_on_store(pool, "export", placement, "--out", tmp_path / "log.csv")
        rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
        assert [row["decision_id"] for row in rows] == [before["decision_id"], after["decision_id"]]

        # The original secret alone cannot produce the later id.
        redis_server.client.hdel("adbandit:store", "signing_secrets")
        wait_until(lambda: pool.send_feedback(after).status_code == 400)
        assert pool.send_feedback(before).json() == {"status": "duplicate"}


def test_erasure_deletes_only_that_users_keys_and_logs_no_user_id(redis_server, capfd):
    user = "ann/1 é"
    with WorkerPool(redis_server.url, size=1) as pool:
        capped_ad = {"frequency_cap": {"impressions": 1, "per_s": 3600}}
        placements = [pool.create_placement({"a": capped_ad}) for _ in range(2)]

        def choose_ads(user):
            return [pool.choose_ad(placement, user=user)["ad_id"] for placement in placements]

        assert choose_ads(user) == choose_ads("bob") == ["a", "a"]
        pool.send_feedback(pool.choose_ad(pool.create_placement("a"), user=user))  # click limit
        assert httpx.delete(f"{pool.urls[0]}/users/bob").status_code == 401
        counts = [pool.http.delete(f"/users/{user}").json()["erased_records"] for _ in range(2)]
        assert counts == [3, 0]
        assert (choose_ads(user), choose_ads("bob")) == (["a", "a"], [None, None])
    log = capfd.readouterr().err
    assert "/users/{user}" in log and "ann" not in log.replace("cannot", "")


def test_erasure_resets_a_campaigns_frequency_cap(pool):
    placements = [pool.create_placement([]) for _ in range(2)]
    campaign = {
        "placements": placements,
        "frequency_cap": {"impressions": 1, "per_s": 3600},
        "ads": {"a": {}},
    }
    pool.http.put("/campaigns/capped", json=campaign).raise_for_status()
    ad_ids = [pool.choose_ad(placement, user="ann")["ad_id"] for placement in placements]
    assert ad_ids == ["capped.a", None]
    pool.http.delete("/users/ann").raise_for_status()
    assert pool.choose_ad(placements[1], user="ann")["ad_id"] == "capped.a"
