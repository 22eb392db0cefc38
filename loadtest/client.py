"""The HTTP client of the load test, the soak test and the chaos harness.

It is built on httptools because a general-purpose client uses several times the CPU per request
that the service does, and so cannot overload it. It never retries a request.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import httptools
import orjson

TIMEOUT = "timeout"
CONNECT_FAILED = "connect failed"
CONNECTION_LOST = "connection lost"

TIMER_RESOLUTION_S = 0.001
TIMEOUT_CHECK_INTERVAL_S = 0.01
MAX_CONCURRENT_CONNECTS = 256
MAX_BURST_SIZE = 4096  # of overdue requests, before the event loop gets to read responses


class Result(NamedTuple):
    """A response, or else the `error` that prevented one."""

    latency_s: float  # from the scheduled send time, which avoids coordinated omission
    status: int = 0
    body: bytes = b""
    has_retry_after: bool = False
    error: str | None = None
    was_sent: bool = True

    @property
    def is_indeterminate(self) -> bool:
        """Whether the request failed although the service may have counted it."""
        return self.was_sent and (self.error is not None or self.status >= 500)

    def parse_json(self) -> Any:
        return orjson.loads(self.body)


class _Request(NamedTuple):
    data: bytes
    scheduled_at: float
    on_result: Callable[[Result], object]

    def fail(self, error: str, was_sent: bool) -> None:
        self.on_result(Result(perf_counter() - self.scheduled_at, error=error, was_sent=was_sent))


class LoadClient:
    """A FIFO request queue in front of a pool of keep-alive connections. Use with `async with`.

    Both timeouts run from the scheduled send time. `queue_timeout_s` limits the wait for a
    connection. Leaving the `async with` block waits for all submitted requests.
    """

    def __init__(
        self,
        url: str,
        max_connections: int,
        timeout_s: float,
        queue_timeout_s: float = math.inf,
        api_key: str = "",
    ) -> None:
        self._url = urlsplit(url)
        self._max_connections = max_connections
        self._timeout_s = timeout_s
        self._queue_timeout_s = min(queue_timeout_s, timeout_s)
        self._headers = f"host: {self._url.netloc}\r\ncontent-type: application/json\r\n"
        if api_key:
            self._headers += f"authorization: Bearer {api_key}\r\n"
        self._queue: deque[_Request] = deque()
        self._idle_connections: dict[_Connection, None] = {}  # an ordered set
        self._in_flight: dict[_Connection, _Request] = {}  # oldest first
        self._connect_tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._timeout_task = asyncio.create_task(self._run_timeout_loop())
        return self

    async def __aexit__(self, exception_type: object, *exception_info: object) -> None:
        while exception_type is None and (self._queue or self._in_flight):
            await asyncio.sleep(TIMEOUT_CHECK_INTERVAL_S)
        self._queue.clear()
        for task in (self._timeout_task, *self._connect_tasks):
            task.cancel()
        self._connect_tasks.clear()
        for connection in (*self._idle_connections, *self._in_flight):
            self.discard_connection(connection, CONNECTION_LOST)

    def encode_post(self, path: str, body: object) -> bytes:
        content = orjson.dumps(body)
        head = f"POST {self._url.path}{path} HTTP/1.1\r\n{self._headers}"
        return f"{head}content-length: {len(content)}\r\n\r\n".encode() + content

    def submit(
        self, data: bytes, scheduled_at: float, on_result: Callable[[Result], object]
    ) -> None:
        """Queue a request from `encode_post`. This is cheaper than `post`, which needs a task."""
        self._queue.append(_Request(data, scheduled_at, on_result))
        self._dispatch_requests()

    async def post(self, path: str, body: object, scheduled_at: float | None = None) -> Result:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.submit(
            self.encode_post(path, body),
            scheduled_at or perf_counter(),
            lambda result: future.cancelled() or future.set_result(result),
        )
        return await future

    def _dispatch_requests(self) -> None:
        expired_before = perf_counter() - self._queue_timeout_s
        while self._queue and self._queue[0].scheduled_at < expired_before:
            self._queue.popleft().fail(TIMEOUT, was_sent=False)
        while self._queue and self._idle_connections:
            connection, _ = self._idle_connections.popitem()
            self._in_flight[connection] = request = self._queue.popleft()
            connection.transport.write(request.data)
        spare_count = self._max_connections - len(self._in_flight)
        while len(self._connect_tasks) < min(
            len(self._queue), spare_count, MAX_CONCURRENT_CONNECTS
        ):
            self._connect_tasks.add(asyncio.create_task(self._open_connection()))

    async def _open_connection(self) -> None:
        use_tls = self._url.scheme == "https"
        try:
            async with asyncio.timeout(self._timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self),
                    self._url.hostname,
                    self._url.port or (443 if use_tls else 80),
                    ssl=use_tls or None,
                )
            if not connection.transport.is_closing():
                self._idle_connections[connection] = None
        except OSError:
            if self._queue:
                self._queue.popleft().fail(CONNECT_FAILED, was_sent=False)
        self._connect_tasks.discard(asyncio.current_task())
        self._dispatch_requests()

    async def _run_timeout_loop(self) -> None:
        while True:
            await asyncio.sleep(TIMEOUT_CHECK_INTERVAL_S)
            while self._in_flight:
                connection, request = next(iter(self._in_flight.items()))
                if perf_counter() < request.scheduled_at + self._timeout_s:
                    break
                self.discard_connection(connection, TIMEOUT)
            self._dispatch_requests()

    def complete_request(
        self, connection: _Connection, status: int, body: bytes, has_retry_after: bool
    ) -> None:
        request = self._in_flight.pop(connection, None)
        if request is None:  # an unsolicited response, such as a 408 on an idle connection
            self.discard_connection(connection, CONNECTION_LOST)
            return
        if not connection.transport.is_closing():
            self._idle_connections[connection] = None
        latency_s = perf_counter() - request.scheduled_at
        request.on_result(Result(latency_s, status, body, has_retry_after))
        self._dispatch_requests()

    def discard_connection(self, connection: _Connection, error: str) -> None:
        connection.transport.abort()
        self._idle_connections.pop(connection, None)
        if request := self._in_flight.pop(connection, None):
            request.fail(error, was_sent=True)


class _Connection(asyncio.Protocol):
    """Parses responses. The `on_*` methods are httptools callbacks."""

    def __init__(self, client: LoadClient) -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._client.discard_connection(self, CONNECTION_LOST)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)  # on a parse error, asyncio closes the connection

    def on_message_begin(self) -> None:
        self._body, self._has_retry_after = b"", False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_retry_after |= name.lower() == b"retry-after"

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        status = self._parser.get_status_code()
        self._client.complete_request(self, status, self._body, self._has_retry_after)


async def iterate_schedule(rate: float, indices: Iterable[int]) -> AsyncIterator[float]:
    """Yield the send time of each request index once it is due, regardless of any responses."""
    start = now = perf_counter()
    for count, index in enumerate(indices, 1):
        scheduled_at = start + index / rate
        if scheduled_at > now or count % MAX_BURST_SIZE == 0:
            await asyncio.sleep(0)
            await sleep_until(scheduled_at)
            now = perf_counter()
        yield scheduled_at


async def sleep_until(deadline: float) -> None:
    while (remaining_s := deadline - perf_counter()) > 0:
        await asyncio.sleep(max(remaining_s, TIMER_RESOLUTION_S))
