"""Simulated clicks that have not been reported yet."""

import numpy as np

from adbandit.domain.array_types import FloatArray


class ClickQueue:
    """Holds one column for each click: report time, cell index, exploration flag and delay.

    Only the clicks due before `_near_until` are searched at each refresh, so a heavy-tailed delay
    does not cost a scan of every pending click.
    """

    def __init__(self) -> None:
        self._near_clicks: FloatArray = np.empty((4, 0))
        self._far_clicks: list[FloatArray] = []
        self._near_until = -1.0

    def push_clicks(self, clicks: FloatArray) -> None:
        is_near = clicks[0] <= self._near_until
        self._near_clicks = np.concatenate((self._near_clicks, clicks[:, is_near]), axis=1)
        self._far_clicks.append(clicks[:, ~is_near])

    def pop_due_clicks(self, now: float, lookahead_s: float) -> FloatArray:
        if now > self._near_until and self._far_clicks:
            self._near_until = now + lookahead_s
            far_clicks, self._far_clicks = np.concatenate(self._far_clicks, axis=1), []
            self.push_clicks(far_clicks)
        clicks, is_due = self._near_clicks, self._near_clicks[0] <= now
        self._near_clicks = clicks[:, ~is_due]
        return clicks[:, is_due]
