"""Runs the worker processes. uvicorn's supervisor replaces a worker that exits."""

import gc
import os
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import parent_process
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from adbandit.api.server.protocol import KEEP_ALIVE_TIMEOUT_S, HttpProtocol
from adbandit.errors import InvalidInputError, UnavailableError

UVICORN_SETTINGS: dict[str, Any] = {
    "loop": "uvloop",
    "http": HttpProtocol,
    "ws": "none",
    "backlog": 16_384,  # when the backlog is full, a client retries its SYN only after 1 s
    "log_level": "warning",
    "access_log": False,  # URLs contain user ids and decision ids
    "proxy_headers": False,  # origins.py reads them
    "server_header": False,
    "timeout_keep_alive": KEEP_ALIVE_TIMEOUT_S,
    "timeout_graceful_shutdown": 10,
    "timeout_worker_healthcheck": 20,
}
# With one worker per core, contention between BLAS threads makes thompson 70 times slower.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
WORKER_STARTUP_TIMEOUT_S = 120
GC_THRESHOLD = 50_000  # requests create almost no reference cycles, so collect rarely


def create_listening_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot listen on {host} port {port}: {error}") from None


def run_server(
    create_app: Callable[[], ASGIApp],
    listener: socket.socket,
    worker_count: int,
    on_ready: Callable[[], None],
    **uvicorn_overrides: Any,
) -> None:
    """Serve until SIGTERM or SIGINT, then complete the requests in flight."""

    class Supervisor(Multiprocess):
        def init_processes(self) -> None:
            super().init_processes()
            if all(worker.wait_until_ready(WORKER_STARTUP_TIMEOUT_S) for worker in self.processes):
                on_ready()
            elif not self.signal_queue:
                self.terminate_all()
                raise UnavailableError("a worker did not start; its error is above")

    os.environ.update(WORKER_ENVIRONMENT)
    protocol: Any = partial(HttpProtocol, listener=listener)
    config = uvicorn.Config(
        partial(_initialize_worker, create_app),
        factory=True,
        workers=worker_count,
        **UVICORN_SETTINGS | {"http": protocol} | uvicorn_overrides,
    )
    Supervisor(config, sockets=[listener]).run()


def _initialize_worker(create_app: Callable[[], ASGIApp]) -> ASGIApp:
    threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()
    app = create_app()
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    return app


def _terminate_on_parent_exit() -> None:
    if parent := parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
