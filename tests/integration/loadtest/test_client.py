"""The load client, against an aiohttp server that responds slowly, in chunks, or not at all."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loadtest.client import CONNECT_FAILED, CONNECTION_LOST, TIMEOUT, LoadClient

pytestmark = pytest.mark.anyio


async def handle_request(request):
    match request.path:
        case "/disconnect":
            request.transport.abort()
        case "/hang":
            await asyncio.Event().wait()
        case "/busy":
            return web.Response(status=503, headers={"Retry-After": "1"})
    _, client_port = request.transport.get_extra_info("peername")
    response = web.json_response([await request.json(), request.path, client_port])
    response.enable_chunked_encoding()
    if request.path == "/close":
        response.force_close()
    return response


@asynccontextmanager
async def start_server(**options):
    server = RawTestServer(handle_request)
    await server.start_server(**options)
    try:
        yield str(server.make_url(""))
    finally:
        await server.close()


@pytest.mark.parametrize(("path", "expected_connections"), [("/echo", 3), ("/close", 20)])
async def test_each_request_gets_its_own_response(path, expected_connections):
    async with start_server() as url, LoadClient(url, 3, timeout_s=30) as client:
        results = await asyncio.gather(*(client.post(path, index) for index in range(20)))
    bodies, _, client_ports = zip(*(result.parse_json() for result in results), strict=True)
    assert list(bodies) == list(range(20))
    assert len(set(client_ports)) == expected_connections


async def test_failures_after_sending_are_indeterminate():
    async with start_server() as url, LoadClient(url, 1, timeout_s=30) as client:
        disconnected, busy = await client.post("/disconnect", 1), await client.post("/busy", 1)
    assert (disconnected.error, disconnected.is_indeterminate) == (CONNECTION_LOST, True)
    assert (busy.status, busy.has_retry_after, busy.is_indeterminate) == (503, True, True)


async def test_request_that_times_out_in_the_queue_is_not_sent():
    async with start_server() as url, LoadClient(url, 1, 1, queue_timeout_s=0.5) as client:
        results = await asyncio.gather(client.post("/hang", 1), client.post("/echo", 1))
        assert (await client.post("/echo", 1)).status == 200
    assert [(result.error, result.is_indeterminate) for result in results] == [
        (TIMEOUT, True),
        (TIMEOUT, False),
    ]


async def test_https_verifies_certificate_and_keeps_path_prefix(certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    async with start_server(ssl=context) as url, LoadClient(f"{url}/ads", 1, 30) as client:
        untrusted = await client.post("/echo", 1)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        trusted = await client.post("/echo", 1)
    assert (untrusted.error, untrusted.is_indeterminate) == (CONNECT_FAILED, False)
    assert trusted.parse_json()[:2] == [1, "/ads/echo"]
