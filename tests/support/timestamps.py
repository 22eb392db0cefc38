"""Readable constants for `WorkerPool.set_clock`."""

from datetime import datetime


def parse_timestamp(iso_time):
    return datetime.fromisoformat(iso_time).timestamp()
