"""The faults and Redis setups. Each fault restores Redis, but the service must recover unaided."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import redis

from tests.support.outages import (
    exhaust_redis_memory,
    make_redis_read_only,
    stop_redis,
    suspend_redis,
)
from tests.support.proxy import LossyProxy
from tests.support.replicated import DURABLE_OPTIONS, Cluster, SentinelDeployment, get_role
from tests.support.servers import RedisServer, wait_until


class ProxiedRedis(ExitStack):
    """One Redis server behind a `LossyProxy`."""

    def __init__(self, *options):
        super().__init__()
        self.server = self.enter_context(RedisServer(*options))
        self.proxy = self.enter_context(LossyProxy(self.server.port))
        self.url = self.proxy.url

    def get_master(self, placement):
        return self.server

    def is_healthy(self):
        return True


class FaultInjector:
    """Injects faults into the Redis servers that hold `placement`, and into the workers."""

    def __init__(self, store, server, rng, placement):
        self.store, self.server, self.rng, self.placement = store, server, rng, placement
        self.master = store.get_master(placement)

    def _sleep_randomly(self, max_duration_s=3.0):
        time.sleep(self.rng.uniform(0.2, max_duration_s))

    def _wait_for_promotion(self, replica):
        wait_until(lambda: get_role(replica) == "master", 60)
        self._sleep_randomly(1)

    def kill_redis(self):
        with stop_redis(self.master):
            self._sleep_randomly(1)

    def suspend_master(self):
        with suspend_redis(self.master):
            self._sleep_randomly()

    def drop_replies(self):
        self.store.proxy.replies_to_drop = self.rng.randint(3, 30)
        wait_until(lambda: self.store.proxy.replies_to_drop <= 0)

    def kill_connections(self):
        for _ in range(10):
            self.master.client.client_kill_filter(_type="normal")
            time.sleep(0.03)

    def flush_scripts(self):
        self.master.client.script_flush()

    def exhaust_memory(self):
        with exhaust_redis_memory(self.master):
            self._sleep_randomly(1)

    def make_read_only(self):
        with make_redis_read_only(self.master):
            self._sleep_randomly(1)

    def kill_worker(self):
        workers = self.server.get_workers()
        worker = self.rng.choice(workers)
        worker.kill()
        wait_until(
            lambda: not worker.is_running() and len(self.server.get_workers()) == len(workers)
        )

    def kill_master(self):
        replica = self.store.get_replica(self.placement)
        with stop_redis(self.master):
            self._wait_for_promotion(replica)

    def kill_master_ahead_of_replica(self):
        replica = self.store.get_replica(self.placement)
        with suspend_redis(replica):
            self.master.client.client_kill_filter(_type="replica")
            time.sleep(0.4)
            self.master.kill()
        self._wait_for_promotion(replica)
        self.master.start()

    def suspend_master_until_failover(self):
        replica = self.store.get_replica(self.placement)
        with suspend_redis(self.master):
            self._wait_for_promotion(replica)

    def kill_replica(self):
        with stop_redis(self.store.get_replica(self.placement)):
            self._sleep_randomly(7)

    def kill_sentinel(self):
        with stop_redis(self.rng.choice(self.store.sentinels)):
            self._sleep_randomly(2)

    def trigger_manual_failover(self):
        replica = self.store.get_replica(self.placement)

        def request_failover():
            if get_role(replica) == "master":
                return True
            with suppress(redis.ResponseError):  # a failover is already in progress
                if isinstance(self.store, Cluster):
                    replica.run_cluster_command("FAILOVER")
                else:
                    self.store.sentinels[0].client.execute_command("SENTINEL", "FAILOVER", "ads")
            time.sleep(1)
            return False

        wait_until(request_failover, 60)

    def migrate_slot(self):
        for _ in self.store.migrate_slot(self.placement, batch_size=5):
            time.sleep(0.02)


class Setup(NamedTuple):
    start_store: Callable
    faults: list[Callable]


_COMMON_FAULTS = [
    FaultInjector.kill_worker,
    FaultInjector.suspend_master,
    FaultInjector.kill_connections,
    FaultInjector.exhaust_memory,
]
_STANDALONE_FAULTS = [
    FaultInjector.drop_replies,
    FaultInjector.kill_redis,
    FaultInjector.make_read_only,
    FaultInjector.flush_scripts,
    *_COMMON_FAULTS,
]
_REPLICATION_FAULTS = [
    FaultInjector.kill_master_ahead_of_replica,
    FaultInjector.kill_master,
    FaultInjector.suspend_master_until_failover,
    FaultInjector.kill_replica,
    FaultInjector.trigger_manual_failover,
    *_COMMON_FAULTS,
]
SETUPS = {
    "single": Setup(lambda: ProxiedRedis(*DURABLE_OPTIONS), _STANDALONE_FAULTS),
    "sentinel": Setup(
        lambda: SentinelDeployment(*DURABLE_OPTIONS),
        [*_REPLICATION_FAULTS, FaultInjector.kill_sentinel],
    ),
    "cluster": Setup(
        lambda: Cluster(*DURABLE_OPTIONS),
        [FaultInjector.migrate_slot, *_REPLICATION_FAULTS, FaultInjector.migrate_slot],
    ),
}
