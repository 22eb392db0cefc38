"""Classifies a user agent as a mobile, tablet or desktop device."""

import re
from functools import lru_cache

CACHE_SIZE = 4096
# In order of precedence. Browsers on Android tablets omit the token "Mobile".
_PATTERN_BY_DEVICE = {
    "tablet": re.compile(r"iPad|Tablet(?! PC)|Kindle|^Mozilla/(?!.*Mobi)(?=.*Android)"),
    "mobile": re.compile(r"Mobi|iPhone|iPod|Android|Opera Mini"),
    "desktop": re.compile(r"Windows|Macintosh|X11"),
}


@lru_cache(CACHE_SIZE)
def classify_device(user_agent: str) -> str | None:
    """Return None if `user_agent` names no device, as an HTTP library's does not."""
    for device, pattern in _PATTERN_BY_DEVICE.items():
        if pattern.search(user_agent):
            return device
    return None
