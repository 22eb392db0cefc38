"""The delivery plan of one goal: how much of it is due at each time."""

from adbandit.allocation.traffic import TrafficProfile

UNIFORM_PROFILE = TrafficProfile()


class DeliveryPlan:
    """Spreads `goal` (impressions, clicks or micros) over a flight in proportion to traffic."""

    def __init__(
        self,
        goal: float,
        starts_at: float,
        ends_at: float,
        profile: TrafficProfile = UNIFORM_PROFILE,
    ) -> None:
        self.goal, self.starts_at, self.ends_at = goal, starts_at, ends_at
        if profile.integrate_until(ends_at) <= profile.integrate_until(starts_at):
            profile = UNIFORM_PROFILE  # the schedule excludes the whole flight
        self._profile = profile
        self._traffic_at_start = profile.integrate_until(starts_at)
        self._flight_traffic = profile.integrate_until(ends_at) - self._traffic_at_start

    def compute_progress(self, time: float) -> float:
        """Return the fraction of the flight's traffic that arrives before `time`."""
        if time >= self.ends_at:
            return 1.0
        if time <= self.starts_at:
            return 0.0
        return (self._profile.integrate_until(time) - self._traffic_at_start) / self._flight_traffic

    def compute_expected(self, time: float) -> float:
        """Return the part of the goal that is due by `time`."""
        return self.goal * self.compute_progress(time)
