"""What belongs to the store and not to one command: its secrets, admin key and log budget."""

import pytest

from tests.support.paths import ROOT
from tests.support.servers import ADMIN_KEY, ServerProcess, run_cli, wait_until


def get_status_with_key(server, key):
    return server.http.get("/placements", headers={"authorization": f"Bearer {key}"}).status_code


@pytest.mark.parametrize(
    "arguments",
    [
        ["stats"],
        ["report"],
        ["key"],
        ["log-budget"],
        ["export", "p", "--out", "log.csv"],
        ["backup", "copy"],
        ["apply", ROOT / "examples/ads.toml", "--dry-run"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_read_only_command_writes_nothing(redis_server, tmp_path, arguments):
    result = run_cli(*arguments, "--redis", redis_server.url, cwd=tmp_path)
    assert "Traceback" not in result.stderr
    assert redis_server.client.keys() == []


def test_apply_creates_no_secrets_that_would_replace_those_of_running_workers(redis_server):
    run_cli("apply", ROOT / "examples/ads.toml", "--redis", redis_server.url)
    assert redis_server.client.hgetall("adbandit:store") == {b"format": b"2"}


def test_newer_store_format_is_rejected(redis_server):
    redis_server.client.hset("adbandit:store", "format", 3)
    assert "upgrade adbandit" in run_cli("stats", "--redis", redis_server.url).stderr


def test_replaced_admin_key_stays_retired(redis_server, tmp_path):
    flags = "--redis", redis_server.url
    with ServerProcess(*flags, "--demo", ADBANDIT_ADMIN_KEY="") as server:
        first_key = run_cli("key", *flags).stdout.strip()
        assert get_status_with_key(server, first_key) == 200
        run_cli("backup", tmp_path / "copy", *flags)
    with ServerProcess(*flags) as server:
        assert get_status_with_key(server, first_key) == 401
        assert run_cli("key", *flags, ADBANDIT_ADMIN_KEY=ADMIN_KEY).stdout.strip() == ADMIN_KEY
        for configured_key in ("", "outdated"):
            result = run_cli("key", *flags, ADBANDIT_ADMIN_KEY=configured_key)
            assert (result.returncode, result.stdout) == (1, "")
            assert "ADBANDIT_ADMIN_KEY" in result.stderr
    assert run_cli("restore", tmp_path / "copy", "--force", *flags).returncode == 0
    assert redis_server.client.hget("adbandit:store", "admin_key") != first_key.encode()
    with ServerProcess(*flags, ADBANDIT_ADMIN_KEY="") as server:
        keys = [first_key, ADMIN_KEY, run_cli("key", *flags).stdout.strip()]
        assert [get_status_with_key(server, key) for key in keys] == [401, 401, 200]


def test_only_a_confirmed_command_shrinks_the_log_budget(redis_server, capfd):
    flags = "--redis", redis_server.url

    def count_log_entries():
        return redis_server.client.xlen("adbandit:{ucb}:log")

    with ServerProcess(*flags, "--demo", "--log-mb=1") as first_server:
        for _ in range(50):
            first_server.http.get("/choose?placement=ucb").raise_for_status()
        with ServerProcess(*flags, "--log-mb=0") as second_server:
            second_server.http.get("/choose?placement=ucb").raise_for_status()
        assert "log budget stays at 1 MiB" in capfd.readouterr().err
        assert "--yes" in run_cli("log-budget", 0.001, *flags).stderr
        assert count_log_entries() == 51
        assert "budget is 0.001 MiB" in run_cli("log-budget", 0.001, "--yes", *flags).stdout
        wait_until(lambda: count_log_entries() < 25)

        metadata = redis_server.client.hgetall("adbandit:store")
        redis_server.client.flushall()  # the running worker writes all of the metadata back
        wait_until(lambda: redis_server.client.hgetall("adbandit:store") == metadata)
