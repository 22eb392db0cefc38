import pytest

from tests.support.browser import Site, chromium, page  # noqa: F401
from tests.support.dashboard import sign_in
from tests.support.snippet import build_script, wait_for_slots

BANNER_SVG = """<svg xmlns="http://www.w3.org/2000/svg" width="300" height="100">
<rect width="300" height="100" fill="teal"/><circle cx="150" cy="50" r="35" fill="gold"/></svg>"""


@pytest.fixture(scope="session", autouse=True)
def _start_worker_pool(_shared_worker_pool):
    """Start it before Playwright, whose event loop makes `asyncio.run` fail in this thread."""


@pytest.fixture
def publisher_site():
    with Site() as site:
        yield site


@pytest.fixture
def advertiser_site():
    with Site() as site:
        site.add_page("/banner.svg", BANNER_SVG)
        yield site


@pytest.fixture
def create_placement(worker_pool, publisher_site):
    """Create a placement that lists the publisher's origin."""
    return lambda ads, **settings: worker_pool.create_placement(
        ads, origins=[publisher_site.url], **settings
    )


@pytest.fixture
def open_page(worker_pool, publisher_site, page):  # noqa: F811
    """Open a publisher page with the snippet, and wait until its slots have settled."""

    def open_publisher_page(body, script_attributes="", head=""):
        script = build_script(worker_pool.urls[0], f"async {script_attributes}")
        page.goto(
            publisher_site.add_page("/", f"<!doctype html>{head}{script}<h1>The news</h1>{body}")
        )
        wait_for_slots(page)

    return open_publisher_page


@pytest.fixture
def open_dashboard(worker_pool, page):  # noqa: F811
    return lambda placement: sign_in(page, worker_pool.urls[0], placement)
