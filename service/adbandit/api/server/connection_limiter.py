"""Limits the connections of one worker, and enforces their timeouts."""

import asyncio
import resource
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Protocol

MAX_CONNECTIONS = 16_384
RESERVED_FILE_DESCRIPTORS = 512  # for Redis connections and files
MAX_EXCESS_CONNECTIONS = 64  # accepted above the limit; each one triggers an eviction
TIMEOUT_CHECK_INTERVAL_S = 2


class Connection(Protocol):
    request_started_at: float

    @property
    def is_response_pending(self) -> bool: ...

    def abort(self) -> None: ...

    def close_if_timed_out(self) -> None: ...


class ConnectionLimiter:
    def __init__(self, connections: Collection[Connection]) -> None:
        """`connections` is the server's own, continuously updated set."""
        self._connections = connections
        fd_limit = raise_file_descriptor_limit(MAX_CONNECTIONS + RESERVED_FILE_DESCRIPTORS)
        available_fd_count = max(fd_limit - RESERVED_FILE_DESCRIPTORS, fd_limit // 2)
        self._max_connections = min(available_fd_count, MAX_CONNECTIONS)
        self._accept_tasks: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.get_running_loop()
        self._close_timed_out_connections()

    def evict_idle_connections(self) -> None:
        """Above the limit, abort the 10% that have waited longest for their client."""
        if len(self._connections) > self._max_connections:
            idle = [item for item in self._connections if not item.is_response_pending]
            idle.sort(key=lambda connection: connection.request_started_at)
            for connection in idle[: self._max_connections // 10]:
                connection.abort()

    def accept_pending_connections(
        self, listener: socket.socket, create_protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        """Drain the listen backlog. uvloop accepts only one connection per loop iteration."""
        capacity = self._max_connections - len(self._connections) + MAX_EXCESS_CONNECTIONS
        with suppress(OSError):  # includes BlockingIOError, when the backlog is empty
            while len(self._accept_tasks) < capacity:
                client_socket, _ = listener.accept()
                task = self._loop.create_task(
                    self._loop.connect_accepted_socket(create_protocol, client_socket)
                )
                self._accept_tasks.add(task)
                task.add_done_callback(self._accept_tasks.discard)

    def _close_timed_out_connections(self) -> None:
        """One periodic scan costs less than a timer for each request."""
        self._loop.call_later(TIMEOUT_CHECK_INTERVAL_S, self._close_timed_out_connections)
        for connection in list(self._connections):
            connection.close_if_timed_out()


def raise_file_descriptor_limit(requested_limit: int) -> int:
    """Raise the soft RLIMIT_NOFILE toward `requested_limit`, and return the resulting limit."""
    soft_limit, hard_limit = (
        requested_limit if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    new_limit = max(soft_limit, min(requested_limit, hard_limit))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    except ValueError, OSError:
        return soft_limit
    return new_limit
