"""The source of a request: its base URL, origin, country and device, and whether it is public."""

import re
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import quote, urlsplit

from adbandit.api.device_detection import classify_device
from adbandit.api.messages import Headers
from adbandit.domain.context import Context
from adbandit.domain.limits import MAX_CONTEXT_TEXT_LENGTH

MAX_USER_AGENT_LENGTH = 512  # the rest is not examined
BROWSER_HEADERS = frozenset(
    [b"origin", b"sec-fetch-site", b"sec-fetch-mode", b"sec-fetch-dest", b"sec-fetch-user"]
)
# Any of these marks a request as public, because a reverse proxy or CDN has forwarded it.
FORWARDING_HEADERS = frozenset(
    [
        b"forwarded",
        b"via",
        b"x-forwarded-for",
        b"x-forwarded-host",
        b"x-forwarded-port",
        b"x-forwarded-prefix",
        b"x-forwarded-proto",
        b"x-real-ip",
        b"cf-connecting-ip",
        b"true-client-ip",
    ]
)
_HOST_PATTERN = re.compile(rb"([A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:\d{1,5})?")
_PREFIX_PATTERN = re.compile(rb"(/[A-Za-z0-9._~%-]+){1,16}")


def get_base_url(headers: Headers) -> str:
    """Return the URL at which the client reached the service, through any proxy.

    A forged header affects only the links in the forger's own response, which is not cacheable.
    """
    return _build_base_url(
        headers.get(b"x-forwarded-proto", b""),
        headers.get(b"x-forwarded-host") or headers.get(b"host", b""),
        headers.get(b"x-forwarded-prefix", b""),
    )


@lru_cache(maxsize=64)
def _build_base_url(scheme: bytes, host: bytes, prefix: bytes) -> str:
    host, prefix = host.partition(b",")[0].strip(), prefix.rstrip(b"/")
    url = b"%b://%b%b" % (
        b"https" if scheme.lower().startswith(b"https") else b"http",
        host if _HOST_PATTERN.fullmatch(host) else b"localhost",
        prefix if _PREFIX_PATTERN.fullmatch(prefix) else b"",
    )
    return url.decode()


def get_foreign_origin(headers: Headers, base_url: str) -> str | None:
    """Return the origin of the requesting page, or None if it has none or it is the service's."""
    fetch_site = headers.get(b"sec-fetch-site")
    if b"origin" not in headers:
        # A cross-site <img> or <script> sends no Origin header, but would count an impression.
        is_navigation = headers.get(b"sec-fetch-dest") == b"document"
        return "null" if fetch_site in (b"cross-site", b"same-site") and not is_navigation else None
    origin = headers[b"origin"].decode("latin-1")
    if fetch_site == b"same-origin" or f"{base_url}/".startswith(f"{origin}/"):
        return None
    return origin or "null"


def get_user_agent(headers: Headers) -> str:
    return headers.get(b"user-agent", b"")[:MAX_USER_AGENT_LENGTH].decode("latin-1")


def get_default_context(
    headers: Headers, user_agent: str | None, country_header: bytes | None
) -> Context:
    """Derive the context keys that apply unless the request gives them.

    `user_agent` is the request's field, which takes precedence over its header.
    """
    context = {}
    if device := classify_device(user_agent or get_user_agent(headers)):
        context["device"] = device
    if country_header and (country := headers.get(country_header)):
        context["country"] = country[:MAX_CONTEXT_TEXT_LENGTH].decode("latin-1").lower()
    return context


def is_loopback_url(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def encode_url(url: str) -> str:
    """Percent-encode what a header cannot contain, and keep existing escapes."""
    return quote(url, safe="!#$%&'()*+,/:;=?@[]~|{}^")
