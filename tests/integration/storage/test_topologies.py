"""Every command on Sentinel and on a cluster, over TLS, and as the ACL user of the docs."""

import json
from contextlib import ExitStack

import pytest

from adbandit.errors import InvalidInputError, UnavailableError
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.redis.server_checks import check_server
from tests.support.engine import build_acl_user, choose_ads, create_placement, open_engine
from tests.support.outages import suspend_redis
from tests.support.replicated import (
    CLUSTER_SLOT_COUNT,
    DURABLE_OPTIONS,
    Cluster,
    SentinelDeployment,
    SentinelServer,
)
from tests.support.servers import (
    BROWSER_USER_AGENT,
    RedisServer,
    ServerProcess,
    find_free_port,
    run_cli,
    wait_until,
)

PLACEMENT_NAMES = ["top", "side", "footer", "mail"]
ADS_FILE = """
[placements.{0}]
holdout = 0.5
features = ["device"]
segments = ["phone"]
[placements.{0}.ads.a]
url = "https://shop.example/a"
frequency_cap = {{ impressions = 99, per_s = 60 }}
"""


@pytest.mark.parametrize("deployment_class", [SentinelDeployment, Cluster])
def test_every_feature_works_with_the_documented_acl(deployment_class, tmp_path):
    (tmp_path / "ads.toml").write_text("".join(map(ADS_FILE.format, PLACEMENT_NAMES)))
    with deployment_class() as store:
        for server in store.servers:
            server.client.execute_command(*build_acl_user("p@ss/word"))
        url = store.url.replace("://", "://adbandit:p%40ss%2Fword@")

        def run_command(*arguments):
            result = run_cli(*arguments, cwd=tmp_path, ADBANDIT_REDIS=url)
            assert result.returncode == 0, result.stderr
            return result.stdout

        with ServerProcess(
            "--ads", tmp_path / "ads.toml", "--log-mb=0.01", ADBANDIT_REDIS=url
        ) as server_process:
            http, batch_request = (
                server_process.http,
                {
                    "slots": [{"placement": name} for name in PLACEMENT_NAMES],
                    "user": "u",
                    "context": {"device": "phone"},
                },
            )
            for _ in range(60):
                decisions = http.post("/choose/batch", json=batch_request).json()["decisions"]
            for decision in decisions:
                assert http.get(decision["view_url"]).json() == {"status": "recorded"}
                assert http.get(
                    decision["click_url"], headers={"user-agent": BROWSER_USER_AGENT}
                ).is_redirect
            http.put("/placements/sold", json={}).raise_for_status()
            cap = {"impressions": 1, "per_s": 60}
            campaign = {"placements": ["sold"], "impressions": 9, "cpm": 1000, "frequency_cap": cap}
            http.put("/campaigns/c", json=campaign | {"ads": {"a": {}}}).raise_for_status()
            sold = http.get("/choose?placement=sold&user=u").json()
            http.post("/conversion", json={"click_id": sold["decision_id"]}).raise_for_status()
            assert http.get("/campaigns/c/stats").json()["spend"] == 1
            run_command("backup", "copy")
            for path in ("/readyz", "/metrics", "/placements", "/placements/top/explain"):
                http.get(path).raise_for_status()
            http.get("/placements/top/report?by=hour").raise_for_status()
            http.post("/placements/top/reset").raise_for_status()
            http.delete("/placements/side/ads/a?purge=true").raise_for_status()
            http.delete("/placements/mail?purge=true").raise_for_status()
            run_command("restore", "copy", "--force")
            for name in PLACEMENT_NAMES:
                stats = http.get(f"/placements/{name}/stats").json()
                assert (stats["impressions"], stats["clicks"]) == (60, 1)
        assert json.loads(run_command("stats", "top", "--json"))["impressions"] == 60
        run_command("export", "top", "--out", "log.csv")
        assert 1 < len((tmp_path / "log.csv").read_text().splitlines()) < 60  # it was trimmed
        denied_commands = {
            entry["object"] for server in store.servers for entry in server.client.acl_log()
        }
        assert denied_commands <= {"client|setinfo"}  # optional in redis-py's handshake
        if deployment_class is Cluster:
            assert len({store.get_master(name) for name in PLACEMENT_NAMES}) > 1


@pytest.mark.anyio
async def test_stalled_shard_or_migrating_slot_blocks_only_its_own_placements():
    with Cluster(replicas=0, node_timeout_ms=60_000) as cluster:
        other_name = next(
            name
            for name in PLACEMENT_NAMES
            if cluster.get_master(name) is not cluster.get_master("p")
        )
        async with open_engine(cluster.url) as engine:
            await create_placement(engine, "p")
            await create_placement(engine, other_name)
            [decision] = await choose_ads(engine, "p")
            with suspend_redis(cluster.get_master("p")):
                pending = engine.record_view(decision)
                await choose_ads(engine, other_name)
                assert not pending.done()
            await pending
            next(steps := cluster.migrate_slot("p", batch_size=3))
            pending = engine.record_feedback(decision, 1)
            await choose_ads(engine, other_name)
            assert not pending.done()
            list(steps)
            assert await pending == "recorded"
        client = RedisClient(cluster.get_master("p").url)
        with pytest.raises(InvalidInputError, match=r"redis\+cluster://"):
            await check_server(client)
        await client.close()


@pytest.mark.anyio
@pytest.mark.parametrize("scheme_suffix", ["", "+cluster", "+sentinel"])
async def test_tls_with_a_client_certificate_and_passwords(scheme_suffix, certificate):
    (cert, key), port = certificate, find_free_port()
    tls = {"tls-cert-file": cert, "tls-key-file": key, "tls-ca-cert-file": cert}
    options = [part for name, value in tls.items() for part in (f"--{name}", str(value))]
    options += ["--tls-port", str(port)]
    if scheme_suffix == "+cluster":
        options += ["--cluster-enabled", "yes", "--tls-cluster", "yes"]
        options += ["--cluster-port", str(find_free_port()), "--cluster-announce-ip", "127.0.0.1"]
    with ExitStack() as stack:
        server, path = stack.enter_context(RedisServer(*options)), "?"
        server.client.execute_command(*build_acl_user("secret"))
        if scheme_suffix == "+cluster":
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, CLUSTER_SLOT_COUNT - 1)
            wait_until(lambda: b":ok" in server.client.execute_command("CLUSTER", "INFO"))
        elif scheme_suffix == "+sentinel":
            settings = [f"sentinel monitor ads 127.0.0.1 {port} 1", "tls-replication yes"]
            settings += [f"{name} {value}" for name, value in tls.items()]
            permissions = "+sentinel|master +sentinel|slaves +sentinel|get-master-addr-by-name"
            settings += [
                f"tls-port {(port := find_free_port())}",
                f"user watcher on >other {permissions}",
            ]
            stack.enter_context(SentinelServer("\n".join(settings)))
            path = "/ads?sentinel_username=watcher&sentinel_password=other&"
        url_without_ca = f"rediss{scheme_suffix}://adbandit:secret@127.0.0.1:{port}{path}"
        url_without_ca += f"ssl_certfile={cert}&ssl_keyfile={key}"
        url = f"{url_without_ca}&ssl_ca_certs={cert}"
        async with open_engine(url) as engine:
            await create_placement(engine)
            assert await engine.record_feedback(*await choose_ads(engine), 1) == "recorded"
        for invalid_url, cause in [
            (url_without_ca, "certificate"),
            (url.replace("secret", "x"), "password"),
        ]:
            with pytest.raises(UnavailableError, match=cause):
                async with open_engine(invalid_url):
                    pass


@pytest.mark.anyio
@pytest.mark.parametrize(("options", "warning_count"), [((), 1), (DURABLE_OPTIONS, 0)])
async def test_redis_without_persistence_produces_a_warning(options, warning_count):
    with RedisServer(*options) as server:
        async with open_engine(server.url) as engine:
            warnings = await check_server(engine.client)
    assert ["appendfsync always" in warning for warning in warnings] == [True] * warning_count


@pytest.mark.parametrize(
    ("url", "expected_text"),
    [
        ("127.0.0.1:6379", "redis://host:port"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encoded"),
        ("redis+sentinel://127.0.0.1:26379", "master-name"),
        ("redis+cluster://127.0.0.1:port", "redis+cluster://host:port"),
        ("redis+cluster://127.0.0.1?db=3", "db"),
        ("redis://127.0.0.1?wait=some", "number of replicas"),
        ("redis://127.0.0.1?colour=red", "colour"),
    ],
)
def test_invalid_url_error_omits_the_password(url, expected_text):
    with pytest.raises(InvalidInputError) as raised:
        RedisClient(url)
    assert expected_text in str(raised.value)
    assert "hunter2" not in str(raised.value)
