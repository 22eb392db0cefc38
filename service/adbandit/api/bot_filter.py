"""Detects requests that no person made: crawlers, link scanners and prefetches.

Each function returns the `reason` under which the request is ignored, or None if it counts.
"""

import re
from functools import lru_cache
from typing import Any

import re2
from crawleruseragents import CRAWLER_USER_AGENTS_DATA

from adbandit.api.messages import Headers
from adbandit.api.origins import BROWSER_HEADERS, MAX_USER_AGENT_LENGTH, get_user_agent

CACHE_SIZE = 4096
CLICK_DESTINATIONS = (b"document", b"iframe", b"frame", b"empty")  # values of Sec-Fetch-Dest

_BOT_KEYWORDS = r"(?i:bots?(\b|_)|crawl|spider|scraper|scanner|\bscan\b)"
# Device models are arbitrary names (CUBOT, Spider X5), so they are removed before matching.
_DEVICE_MODEL = re.compile(r"(?<=Android )[\d.]+; ([a-z]{2}[-_]\w\w; )?[^;)]*|(?i:cubot)")
# These apps' link previewers are on the crawler list. In a browser's user agent, the same name
# denotes the app's own browser.
_IN_APP_BROWSER = re.compile(
    r"Viber|WhatsApp|MetaIAB|Mastodon|Bluesky|Tumblr|Goodreads|Hatena(?!-)|Feedly|NewsBlur"
    r"|Notion/|Asana/|Sogou(?=Mobile|MSE|Search)|CamScanner"
)
# Only a browser, or an app on a known platform, can deliver a person's click.
_BROWSER_OR_PLATFORM = re.compile(
    r"Mozilla/|Opera|UCWEB|Android|iPhone|iPad|iOS|Darwin/|MIDP|Lynx/|Links|w3m/"
)


def get_ignore_reason(headers: Headers) -> str | None:
    """Classify a request that a browser is expected to have made."""
    if (
        b"sec-purpose" in headers
        or b"purpose" in headers
        or b"x-purpose" in headers
        or headers.get(b"x-moz") == b"prefetch"
    ):
        return "prefetch"
    user_agent = get_user_agent(headers)
    return classify_user_agent(user_agent) if user_agent else "no_user_agent"


def get_click_ignore_reason(headers: Headers, method: str) -> str | None:
    if method == "HEAD":
        return "head_request"
    if reason := get_ignore_reason(headers):
        return reason
    if not _BROWSER_OR_PLATFORM.search(get_user_agent(headers)):
        return "crawler"
    return None if headers.get(b"sec-fetch-dest", b"document") in CLICK_DESTINATIONS else "embedded"


def get_view_ignore_reason(headers: Headers) -> str | None:
    """Servers report views too, so an HTTP library's user agent is accepted."""
    if BROWSER_HEADERS.isdisjoint(headers):
        return _classify_server_user_agent(get_user_agent(headers))
    return get_ignore_reason(headers)


@lru_cache(CACHE_SIZE)
def classify_user_agent(user_agent: str) -> str | None:
    return _match_user_agent(_CRAWLERS_AND_LIBRARIES, user_agent)


@lru_cache(CACHE_SIZE)
def _classify_server_user_agent(user_agent: str) -> str | None:
    return _match_user_agent(_CRAWLERS, user_agent)


def _match_user_agent(pattern: Any, user_agent: str) -> str | None:
    user_agent = _DEVICE_MODEL.sub("", user_agent[:MAX_USER_AGENT_LENGTH])
    if user_agent.startswith("Mozilla/") and "AppleWebKit" in user_agent:
        user_agent = _IN_APP_BROWSER.sub("", user_agent)
    return "crawler" if pattern.search(user_agent.encode()) else None


def _compile_crawler_pattern(excluded_tag: str | None = None) -> Any:
    """RE2 matches all 1,500 patterns in one pass. With `re`, they cost more than a request."""
    patterns = [
        crawler["pattern"]
        for crawler in CRAWLER_USER_AGENTS_DATA
        if excluded_tag not in crawler.get("tags", ())
    ]
    options = re2.Options()
    options.max_mem = 32 * 2**20  # the default is too small for the DFA
    options.log_errors = False
    return re2.compile("|".join([*patterns, _BOT_KEYWORDS]).encode(), options)


_CRAWLERS_AND_LIBRARIES = _compile_crawler_pattern()
_CRAWLERS = _compile_crawler_pattern(excluded_tag="http-library")
