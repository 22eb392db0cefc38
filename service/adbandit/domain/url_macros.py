"""Expands `{click_id}`, `{ad_id}`, `{campaign}` and `{placement}` in an ad's URL."""

import re
from urllib.parse import quote

_MACRO_PATTERN = re.compile(r"\{(click_id|ad_id|campaign|placement)\}")
_URL_PATTERN = re.compile(r"(?P<origin>[^/]*//[^/?#]*)(?P<path_and_query>[^#]*)(?P<fragment>.*)")


def expand_url_macros(url: str, decision_id: str, ad_id: str, campaign: str | None) -> str:
    """Only the path and query are expanded, so that no value can change the redirect's host."""
    if "{" not in url or not (parts := _URL_PATTERN.fullmatch(url)):
        return url
    values = {
        "click_id": decision_id,
        "ad_id": ad_id,
        "campaign": campaign or "",
        "placement": decision_id.rpartition(".")[0],
    }
    origin, path_and_query, fragment = parts.groups()
    expanded = _MACRO_PATTERN.sub(lambda macro: quote(values[macro[1]], safe=""), path_and_query)
    return origin + expanded + fragment
