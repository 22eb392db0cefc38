"""The request and response types of the fast path, and size-limited reading of ASGI bodies."""

from dataclasses import dataclass

import starlette.requests

from adbandit.errors import PayloadTooLargeError

MAX_SERVING_BODY_BYTES = 64 * 1024
MAX_ADMIN_BODY_BYTES = 16 * 2**20

type Headers = dict[bytes, bytes]  # by lower-case name
type HeaderList = list[tuple[bytes, bytes]]
type Response = tuple[int, HeaderList, bytes]  # status, headers, body

NO_STORE_HEADER = (b"cache-control", b"no-store")
JSON_HEADER = (b"content-type", b"application/json")


@dataclass(slots=True)
class Request:
    method: str
    path: str
    query: bytes
    headers: Headers
    body: bytes = b""
    peer: tuple[str, int] | None = None  # the host and port of the connection's other end


async def read_body(request: starlette.requests.Request, max_bytes: int) -> bytes:
    """Read the body of an ASGI request. `HttpProtocol` enforces the timeout."""
    if int(request.headers.get("content-length", 0)) <= max_bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                break
        else:
            return bytes(body)
    raise PayloadTooLargeError(f"the body exceeds the limit of {max_bytes:,} bytes")
