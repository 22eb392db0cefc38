import numpy as np
import pytest

from adbandit.allocation.plan import DeliveryPlan
from adbandit.allocation.traffic import TrafficProfile

HOUR_S, DAY_S, WEEK_S = 3600, 86_400, 604_800
NOW = 2900 * WEEK_S


def build_history(day_count, count_requests):
    return {time: count_requests(time) for time in range(NOW - day_count * DAY_S, NOW, HOUR_S)}


def test_plan_without_history_is_linear_within_the_flight():
    plan = DeliveryPlan(600, NOW + 30, NOW + 90, TrafficProfile.from_history({}, NOW))
    expected = [plan.compute_expected(NOW + seconds) for seconds in (0, 30, 45, 90, 1000)]
    assert expected == pytest.approx([0, 0, 150, 600, 600])


def test_plan_follows_daily_and_weekly_cycles():
    def count_requests(time):
        return (3000 if time % DAY_S < DAY_S / 2 else 1000) * (2 if time % WEEK_S < DAY_S else 1)

    profile = TrafficProfile.from_history(build_history(28, count_requests), NOW)
    plan = DeliveryPlan(3200, NOW, NOW + WEEK_S, profile)
    cumulative = [plan.compute_expected(NOW + index * DAY_S / 2) for index in range(15)]
    assert np.diff(cumulative) == pytest.approx([600, 200] + [300, 100] * 6, rel=0.02)


def test_daily_cycle_extends_to_weekdays_without_history():
    history = build_history(3, lambda time: 3000 if time % DAY_S < DAY_S / 2 else 1000)
    plan = DeliveryPlan(100, NOW, NOW + DAY_S, TrafficProfile.from_history(history, NOW))
    assert plan.compute_expected(NOW + DAY_S / 2) == pytest.approx(75, abs=2)


def test_history_under_a_day_gives_a_uniform_profile():
    profile = TrafficProfile.from_history({NOW - 5 * HOUR_S: 10, NOW - HOUR_S: 900}, NOW)
    assert (profile.weights == 1).all()


def test_plan_advances_only_within_the_schedule():
    def is_scheduled(time):
        return DAY_S + 9 * HOUR_S <= time % WEEK_S < DAY_S + 17 * HOUR_S

    profile = TrafficProfile().apply_schedule(is_scheduled, NOW - 12_345)
    plan = DeliveryPlan(80, NOW, NOW + WEEK_S, profile)
    expected = [plan.compute_expected(NOW + DAY_S + hour * HOUR_S) for hour in (9, 10, 17)]
    assert expected == pytest.approx([0, 10, 80])
    unscheduled_plan = DeliveryPlan(80, NOW, NOW + HOUR_S, profile)
    assert unscheduled_plan.compute_expected(NOW + HOUR_S / 2) == pytest.approx(40)
