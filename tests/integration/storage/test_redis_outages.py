"""A Redis that fails under a running `adbandit serve`."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from adbandit.errors import UnavailableError
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.redis.node import MAX_CONNECTIONS
from tests.support.engine import ADS
from tests.support.outages import (
    exhaust_redis_memory,
    fail_redis_persistence,
    make_redis_read_only,
    stop_redis,
    suspend_redis,
)
from tests.support.proxy import LossyProxy
from tests.support.replicated import DURABLE_OPTIONS
from tests.support.servers import (
    ADMIN_HEADERS,
    BROWSER_USER_AGENT,
    RedisServer,
    ServerProcess,
    run_cli,
    wait_until,
)

_placement_numbers = itertools.count()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    ads = tmp_path_factory.mktemp("ads") / "ads.toml"
    ads.write_text("[placements.from-file.ads.a]\n")
    with (
        RedisServer(*DURABLE_OPTIONS) as server,
        LossyProxy(server.port) as proxy,
        ServerProcess("--redis", proxy.url, "--ads", ads) as service,
    ):
        yield server, proxy, service.http


@pytest.fixture
def site(deployment):
    (server, proxy, http), name = deployment, f"p{next(_placement_numbers)}"
    http.put(f"/placements/{name}", json={"policy": "uniform", "ads": ADS}).raise_for_status()

    def get_counts():
        stats = http.get(f"/placements/{name}/stats").json()
        return stats["impressions"], stats["clicks"]

    return SimpleNamespace(
        server=server,
        proxy=proxy,
        http=http,
        name=name,
        get_counts=get_counts,
        choose_ad=lambda: http.post("/choose", json={"placement": name}),
        send_feedback=lambda response: http.post(
            "/feedback", json={"decision_id": response.json()["decision_id"]}
        ),
    )


@pytest.mark.parametrize(
    "inject_fault",
    [stop_redis, suspend_redis, exhaust_redis_memory, make_redis_read_only, fail_redis_persistence],
)
def test_outage_returns_503_but_redirects_clicks_and_recovers(site, inject_fault):
    decision = site.choose_ad()
    click_url = decision.json()["click_url"]
    with inject_fault(site.server), ThreadPoolExecutor() as pool:
        click_response = pool.submit(
            site.http.get, click_url, headers={"user-agent": BROWSER_USER_AGENT}
        )
        for future in [pool.submit(site.choose_ad), pool.submit(site.send_feedback, decision)]:
            assert (future.result().status_code, future.result().headers["retry-after"]) == (
                503,
                "1",
            )
            assert future.result().json()["code"] == "store_unavailable"
        assert click_response.result().headers["location"] == decision.json()["creative"]["url"]
        assert site.http.get("/healthz").status_code == 200
    assert site.choose_ad().status_code == 200
    status = site.send_feedback(decision).json()["status"]
    if inject_fault is suspend_redis:  # a request that timed out may be counted, but only once
        assert site.get_counts() in [(2, 1), (3, 1)]
    else:
        assert (status, site.get_counts()) == ("recorded", (2, 1))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        (stop_redis, "unreachable"),
        (suspend_redis, "timed out"),
        (exhaust_redis_memory, "maxmemory"),
        (make_redis_read_only, "read only"),
        (fail_redis_persistence, "disk"),
    ],
)
async def test_client_error_names_the_cause(redis_server, inject_fault, cause):
    async with RedisClient(redis_server.url) as client:
        with inject_fault(redis_server), pytest.raises(UnavailableError, match=cause):
            await client.execute_command("SET", "key", "value")


def test_readiness_follows_redis(site):
    with stop_redis(site.server):
        assert site.http.get("/readyz").status_code == 503
    assert site.http.get("/readyz").status_code == 200


def test_purge_succeeds_at_maxmemory(site):
    with exhaust_redis_memory(site.server):
        assert site.http.delete(f"/placements/{site.name}?purge=true").is_success
    assert site.choose_ad().status_code == 404


def test_write_with_a_lost_reply_is_counted_once_and_reported_as_recorded(site):
    site.proxy.replies_to_drop, lost_before = 2, site.proxy.dropped_reply_count
    decision = site.choose_ad()
    site.proxy.replies_to_drop = 2
    assert site.send_feedback(decision).json() == {"status": "recorded"}
    assert (site.get_counts(), site.proxy.dropped_reply_count - lost_before) == ((1, 1), 4)


def test_decisions_lost_in_a_rollback_accept_no_feedback(site, tmp_path):
    kept, aof_directory = site.choose_ad(), site.server.directory / "appendonlydir"
    shutil.copytree(aof_directory, tmp_path / "older")
    lost = site.choose_ad()
    with stop_redis(site.server):
        shutil.copytree(tmp_path / "older", aof_directory, dirs_exist_ok=True)
    new = site.choose_ad()  # must not reuse the lost decision's sequence number
    assert [site.send_feedback(decision).status_code for decision in (lost, kept, new)] == [
        410,
        200,
        200,
    ]
    assert site.get_counts() == (2, 2)


def test_ads_file_is_applied_again_after_total_data_loss(site):
    lost = site.http.get("/choose?placement=from-file")
    with stop_redis(site.server):
        shutil.rmtree(site.server.directory / "appendonlydir")
    wait_until(lambda: site.http.get("/placements/from-file").status_code == 200)
    new = site.http.get("/choose?placement=from-file")
    assert [site.send_feedback(decision).status_code for decision in (lost, new)] == [410, 200]
    assert site.choose_ad().status_code == 404


def test_missing_key_never_causes_a_server_error(site):
    site.send_feedback(site.choose_ad())
    pattern = f"adbandit:{{{site.name}}}:*"
    for key in site.server.client.keys(pattern):
        decision = site.choose_ad()
        serialized_value = site.server.client.dump(key)
        site.server.client.delete(key)
        site.server.client.hset(pattern.replace("*", "state"), "version", key)
        responses = [site.choose_ad(), site.send_feedback(decision)]
        responses += [
            site.http.get(f"/placements/{site.name}{suffix}")
            for suffix in ("", "/stats", "/report")
        ]
        assert {response.status_code for response in responses} <= {200, 404, 410}, key
        site.server.client.restore(key, 0, serialized_value, replace=True)


def test_concurrent_requests_share_a_bounded_connection_pool(site):
    def get_status_code(path):  # a pooled httpx client would close sockets under its other threads
        with closing(
            HTTPConnection("127.0.0.1", site.http.base_url.port, timeout=30)
        ) as connection:
            connection.request("GET", path, headers=ADMIN_HEADERS)
            return connection.getresponse().status

    paths = [f"/choose?placement={site.name}"] * 100 + [f"/placements/{site.name}"] * 100
    with ThreadPoolExecutor(200) as pool:
        site.server.client.client_pause(300)
        assert set(pool.map(get_status_code, paths)) == {200}
    assert site.server.client.info()["connected_clients"] <= MAX_CONNECTIONS + 1


def test_serve_rejects_an_eviction_policy():
    with RedisServer("--maxmemory-policy", "volatile-lru") as server:
        result = run_cli("serve", "--port=0", "--redis", server.url)
    assert result.returncode == 1
    assert "set maxmemory-policy to noeviction" in result.stderr
