"""The benchmark's harness and its checks of responses."""

import shutil
from dataclasses import replace

import pytest

from loadtest.admin import LoadTestError
from loadtest.bench.harness import BenchmarkHarness, BenchmarkSettings
from loadtest.bench.measurement import CaseGroup, Measurement, measure_group
from loadtest.bench.server import build_choose_workload
from loadtest.bench.serving import BASELINE, FEEDBACK_WORKLOAD


@pytest.fixture(scope="module")
def harness():
    if not shutil.which("wrk"):
        pytest.skip("wrk is not on PATH")
    with BenchmarkHarness(BenchmarkSettings()) as harness:
        yield harness


@pytest.fixture(scope="module")
def service(harness):
    return harness.start_service()


def test_first_clicks_are_timed_and_duplicate_clicks_fail_the_run(service):
    placement = service.create_placement()
    workload = service.bind_new_decisions(FEEDBACK_WORKLOAD, placement)
    workload = replace(workload, values=workload.values[:500])
    result, _ = service.run_workload(workload)

    assert 0 < result.response_count <= service.get_stats(placement)["clicks"] <= 500
    with pytest.raises(LoadTestError, match="duplicate"):
        service.run_workload(workload)


def test_error_response_fails_the_run(service):
    with pytest.raises(LoadTestError, match="HTTP 404"):
        service.run_workload(replace(build_choose_workload("missing"), expected_text=""))


def test_baseline_records_feedback_once(harness):
    baseline = harness.start_baseline(BASELINE)
    decision = baseline.send_request("POST", "/choose", {"placement": baseline.create_placement()})
    statuses = [baseline.send_request("POST", "/feedback", decision)["status"] for _ in range(2)]
    assert statuses == ["recorded", "duplicate"]


def test_ratios_are_medians_of_the_ratios_within_each_round():
    def create_probe(*speeds):
        return iter([Measurement({"rate": speed}, speed) for speed in speeds]).__next__

    group = CaseGroup({"a": create_probe(1, 10, 100), "b": create_probe(2, 90, 300)}, ["a"])
    reference = CaseGroup({"b": create_probe(4, 180, 30)})
    assert measure_group(group, reference, round_count=3) == [
        {"case": "a", "rate": 10, "× a": 1},
        {"case": "b", "rate": 90, "× a": 3, "reference rate": 30, "× reference": 0.5},
    ]
