"""The preconditions of a commit, with no Redis."""

from adbandit.storage.commit_writer import CounterPrecondition, Preconditions
from adbandit.storage.schema import CounterColumn
from tests.support.planning import build_job, build_placement, plan_batch


def plan_preconditions(placement, slot_count=10, **options):
    jobs = [build_job() for _ in range(slot_count)]
    return plan_batch(placement, jobs, **options).commit.preconditions


def test_placement_without_limits_has_no_preconditions():
    assert plan_preconditions(build_placement({"a": {}})) == Preconditions()


def test_near_cap_reserves_the_whole_batch_and_far_cap_bounds_the_total():
    ads = {"near": {"max_impressions": 100}, "far": {"max_impressions": 50_000}}
    placement = build_placement(ads, {"near": {"served": 40}}, segments=["x"])
    preconditions = plan_preconditions(placement)
    assert preconditions.counters == (
        CounterPrecondition(CounterColumn.SERVED, 90, ["1:0", "1:1"]),
    )
    assert preconditions.max_served == 40 + 50_000 - 10


def test_preconditions_do_not_depend_on_the_selected_ads():
    placement = build_placement({"a": {"max_impressions": 30}, "b": {"max_impressions": 500}})
    plans = [plan_batch(placement, [build_job(include=(ad_id,))]) for ad_id in "ab"]
    assert plans[0].commit.preconditions == plans[1].commit.preconditions


def test_cap_within_reach_of_the_batch_allows_no_concurrent_impression():
    placement = build_placement({"a": {"max_impressions": 45}, "b": {}}, {"a": {"served": 40}})
    assert [each.max_value for each in plan_preconditions(placement).counters] == [40]


def test_many_near_caps_are_covered_by_the_placement_total():
    ads = {f"ad{number}": {"max_impressions": 1000 + number} for number in range(200)}
    preconditions = plan_preconditions(build_placement(ads))
    assert (len(preconditions.counters), preconditions.max_served) == (64, 1064 - 10)


def test_only_policies_that_cannot_lag_require_the_latest_counters():
    for policy, expected in ("ucb", True), ("thompson", False):
        placement = build_placement({"a": {}}, policy=policy)
        preconditions = plan_preconditions(placement, requires_latest_counters=True)
        assert preconditions.requires_latest_counters is expected
