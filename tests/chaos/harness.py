"""Runs two workers under load and, for each fault, injects it, awaits recovery and audits."""

import random
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.chaos.campaigns import create_campaigns
from tests.chaos.faults import SETUPS, FaultInjector
from tests.chaos.guards import copy_package_without_guard
from tests.chaos.ledger import Ledger
from tests.chaos.placements import PLACEMENTS
from tests.chaos.traffic import TrafficGenerator
from tests.support.servers import ServerProcess, wait_until

MIN_RESPONSES_PER_PLACEMENT = 20  # before a fault, and again after it
REPLICA_DISCOVERY_S = 1.2  # a worker checks for a reconnected replica once per second


def run_faults(setup, faults, seed, removed_guard=None):
    """Return the ledger after the last fault, or after the first that causes a violation."""
    rng, ledger = random.Random(seed), Ledger()
    with ExitStack() as stack:
        variables = {}
        if removed_guard:
            variables["PYTHONPATH"] = directory = stack.enter_context(TemporaryDirectory())
            copy_package_without_guard(removed_guard, Path(directory))
        store = stack.enter_context(SETUPS[setup].start_store())
        server = stack.enter_context(ServerProcess("--redis", store.url, workers=2, **variables))
        for placement, settings in PLACEMENTS.items():
            server.http.put(f"/placements/{placement}", json=settings).raise_for_status()
        create_campaigns(server.http)
        traffic = TrafficGenerator(server.url, ledger, random.Random(seed))

        for inject_fault in faults:
            placement, initial_totals = rng.choice(list(PLACEMENTS)), ledger.totals.copy()
            with traffic.run_in_background():
                _wait_for_responses(ledger)
                inject_fault(FaultInjector(store, server, rng, placement))
                wait_until(store.is_healthy, 90)
                _wait_for_responses(ledger)
                if setup != "single":
                    time.sleep(REPLICA_DISCOVERY_S)
            ledger.audit_counts(server.http)
            ledger.audit_context_model(store.url)
            ledger.audit_invoices(store.url)
            totals = ledger.totals - initial_totals
            print(
                f"{setup:8} {inject_fault.__name__:32} {totals['decisions']:6,} decisions "
                f"{totals['503']:5,} × 503 {totals['connection errors']:3,} connection errors",
                flush=True,
            )
            if ledger.violations:
                break
    return ledger


def _wait_for_responses(ledger):
    counts = ledger.responses_by_placement
    targets = {name: counts[name] + MIN_RESPONSES_PER_PLACEMENT for name in PLACEMENTS}
    wait_until(
        lambda: ledger.violations or all(counts[name] >= targets[name] for name in PLACEMENTS), 60
    )
