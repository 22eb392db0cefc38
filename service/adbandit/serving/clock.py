"""The worker's clock, corrected against Redis's."""

import logging
from collections.abc import Callable

logger = logging.getLogger("adbandit")


class Clock:
    """Redis rejects a commit whose time is off by over `max_skew_s`, so skew is never stored."""

    def __init__(self, source: Callable[[], float], max_skew_s: float) -> None:
        self.now = self._source = source
        self.max_skew_s = max_skew_s
        self._offset_s = 0.0

    def synchronize(self, redis_time: float) -> None:
        """Follow Redis's time until the next rejection."""
        offset_s = redis_time - self._source()
        if abs(offset_s) < self.max_skew_s / 2:
            offset_s = 0.0
        if abs(offset_s - self._offset_s) > self.max_skew_s / 2:
            fields = {"log_fields": {"skew_s": round(-offset_s, 3)}}
            logger.warning("the worker's clock skew against Redis has changed", extra=fields)
        self._offset_s = offset_s
        self.now = (lambda: self._source() + offset_s) if offset_s else self._source
