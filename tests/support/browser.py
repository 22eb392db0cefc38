"""Chromium fixtures, and a small HTTP server for the pages that tests open.

Outside tests/browser, import both fixtures:
`from tests.support.browser import chromium, page  # noqa: F401`.
"""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import BROWSER_USER_AGENT

CHROMIUM_ARGUMENTS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    # The bot filter ignores headless Chromium's own user agent. Unlike Playwright's option, the
    # flag also covers prefetch requests.
    f"--user-agent={BROWSER_USER_AGENT}",
]
CONTENT_TYPES = {".svg": "image/svg+xml", ".css": "text/css"}


@pytest.fixture(scope="module")
def chromium():
    """Module-scoped, because `asyncio.run` fails in this thread while Playwright is running."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium, request):
    """A page in a new context. An uncaught script error fails the test.

    If SCREENSHOTS names a directory, the page's final state is saved there.
    """
    context = chromium.new_context(viewport={"width": 1100, "height": 800})
    new_page, script_errors = context.new_page(), []
    new_page.on("pageerror", lambda error: script_errors.append(error))
    yield new_page
    if directory := os.environ.get("SCREENSHOTS"):
        new_page.screenshot(path=Path(directory) / f"{request.node.name}.png", full_page=True)
    context.close()
    assert not script_errors


def run_in_thread(function, *arguments, **options):
    """Call a `function` that starts its own event loop, such as `generate_impressions`."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments, **options).result()


class Site:
    """A separate origin that serves the added pages and records `requested_paths`."""

    def __init__(self):
        self._pages = pages = {}
        self.requested_paths = requested_paths = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requested_paths.append(self.path)
                content_type = CONTENT_TYPES.get(Path(self.path).suffix, "text/html")
                self.send_response(200 if self.path in pages else 404)
                self.send_header("content-type", f"{content_type}; charset=utf-8")
                self.end_headers()
                self.wfile.write(pages.get(self.path, "").encode())

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def add_page(self, path, content):
        """Serve `content` at `path`, and return its URL."""
        self._pages[path] = content
        return self.url + path

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._server.shutdown()
        self._server.server_close()
