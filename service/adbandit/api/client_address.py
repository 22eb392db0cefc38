"""Identifies a visitor who has no `user` by public address and user agent, for the click limit."""

from functools import lru_cache
from ipaddress import ip_address, ip_network

from adbandit.api.messages import Request
from adbandit.api.origins import get_user_agent

# The original client comes before any proxy, whose address many visitors share. A client can forge
# these headers, but it can change its user agent just as easily.
_ADDRESS_HEADERS = b"cf-connecting-ip", b"true-client-ip", b"x-forwarded-for", b"x-real-ip"
_PRIVATE_NETWORKS = [
    *map(ip_network, ("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16")),
    *map(ip_network, ("172.16.0.0/12", "192.168.0.0/16", "::/127", "fc00::/7", "fe80::/10")),
]


def identify_client(request: Request) -> str | None:
    """Return None if no public address is known, as for a proxy that does not forward it."""
    headers = request.headers
    forwarded = b",".join([headers[name] for name in _ADDRESS_HEADERS if name in headers])
    candidates = forwarded.decode("latin-1").split(",", 16) if forwarded else []
    if request.peer:
        candidates.append(request.peer[0])
    for text in candidates:
        if address := _parse_public_address(text.strip()[:64]):
            return f"{address} {get_user_agent(headers)}"
    return None


@lru_cache(maxsize=1024)
def _parse_public_address(text: str) -> str | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    return None if any(address in network for network in _PRIVATE_NETWORKS) else str(address)
