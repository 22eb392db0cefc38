"""Builds publisher pages that embed the snippet, and inspects their slots."""

from playwright.sync_api import expect

FALLBACK_TEXT = "Fallback content"
# The first occurrence of an attribute wins, so a test can set a shorter timeout.
LONG_TIMEOUT_ATTRIBUTE = 'data-timeout-ms="30000"'


def build_slot(placement, attributes=""):
    return f'<div data-adbandit="{placement}" {attributes}>{FALLBACK_TEXT}</div>'


def build_script(service_url, attributes="async"):
    source = f"{service_url}/adbandit.js"
    return f'<script src="{source}" {attributes} {LONG_TIMEOUT_ATTRIBUTE}></script>'


def build_ads(*ad_ids, **fields):
    """Return ad settings by id, each with its id as the title."""
    return {ad_id: {"title": ad_id, **fields} for ad_id in ad_ids}


def wait_for_slots(page):
    """Wait until every slot that is not `hidden` is filled or empty."""
    settled = "[data-adbandit-state=filled], [data-adbandit-state=empty], [hidden]"
    expect(page.locator(f"[data-adbandit]:not({settled})")).to_have_count(0)


def get_slot_texts(page):
    return page.locator("[data-adbandit]").all_inner_texts()


def get_ad_titles(page):
    return page.locator(".adbandit-title").all_text_contents()


def append_html(page, html):
    page.evaluate("html => document.body.insertAdjacentHTML('beforeend', html)", html)
