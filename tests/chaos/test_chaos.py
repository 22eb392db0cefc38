"""A short version of `python -m tests.chaos`."""

import pytest

from tests.chaos.faults import FaultInjector
from tests.chaos.guards import GUARDS, copy_package_without_guard
from tests.chaos.harness import run_faults


@pytest.mark.parametrize(
    ("setup", "faults"),
    [
        (
            "single",
            [FaultInjector.drop_replies, FaultInjector.kill_redis, FaultInjector.kill_worker],
        ),
        ("sentinel", [FaultInjector.kill_master_ahead_of_replica]),
        ("cluster", [FaultInjector.migrate_slot, FaultInjector.kill_master_ahead_of_replica]),
    ],
)
def test_acknowledged_counts_survive_faults(setup, faults):
    ledger = run_faults(setup, faults, seed=1)
    assert ledger.violations == []
    assert ledger.totals["503"] and ledger.totals["clicks"]
    assert ledger.invoiced_micros and "goal-3" in ledger.completed_campaigns


def test_audit_fails_without_idempotency_guard():
    faults = [FaultInjector.drop_replies] * 5
    ledger = run_faults("single", faults, seed=1, removed_guard="repeat-check")
    assert any("twice" in violation or "two clicks" in violation for violation in ledger.violations)


@pytest.mark.parametrize("guard_name", GUARDS)
def test_guard_still_matches_the_source(guard_name, tmp_path):
    copy_package_without_guard(guard_name, tmp_path)
    guard = GUARDS[guard_name]
    assert guard.source not in (tmp_path / "adbandit" / guard.path).read_text()
