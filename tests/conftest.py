import shutil
import subprocess

import httpx
import pytest

from tests.support.servers import BROWSER_USER_AGENT, RedisServer
from tests.support.worker_pool import WorkerPool


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis_server():
    """A Redis server that no other test uses."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_worker_pool():
    with RedisServer() as server, WorkerPool(server.url) as worker_pool:
        yield worker_pool


@pytest.fixture
def worker_pool(_shared_worker_pool):
    """Four worker processes shared by all tests. Each test creates its own placements."""
    yield _shared_worker_pool
    _shared_worker_pool.set_clock(0)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1 and of its private key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem", directory / "key.pem"


@pytest.fixture(scope="session")
def browser_client():
    """An HTTP client with a browser's user agent and no API key."""
    with httpx.Client(headers={"user-agent": BROWSER_USER_AGENT}, timeout=30) as client:
        yield client
