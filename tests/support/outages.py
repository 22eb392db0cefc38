"""Context managers that inject a fault into a `RedisServer` and undo it on exit."""

import signal
import socket
from contextlib import contextmanager

from tests.support.servers import wait_until


@contextmanager
def suspend_redis(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def stop_redis(server):
    server.kill()
    yield
    server.start()


@contextmanager
def exhaust_redis_memory(server):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


@contextmanager
def make_redis_read_only(server):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_master:
        server.client.replicaof(*unresponsive_master.getsockname())
        yield
        server.client.replicaof("NO", "ONE")


@contextmanager
def fail_redis_persistence(server):
    (server.directory / "dump.rdb").mkdir()  # makes the snapshot fail, as a full disk would
    server.client.config_set("save", "3600 1")
    server.client.bgsave()
    wait_until(lambda: server.client.info()["rdb_last_bgsave_status"] == "err")
    yield
    server.client.config_set("save", "")
    (server.directory / "dump.rdb").rmdir()
