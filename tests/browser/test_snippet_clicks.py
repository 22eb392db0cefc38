"""Clicks on ads that the snippet has filled."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.paths import read_code_blocks
from tests.support.servers import ServerProcess, find_free_port, wait_until
from tests.support.snippet import build_ads, build_script, build_slot, wait_for_slots

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
PREFETCH_ALL_LINKS = {"prefetch": [{"where": {"href_matches": "/*"}, "eagerness": "immediate"}]}


@pytest.fixture
def render_hook():
    _, hook = read_code_blocks("docs/how-to/embed-ads.md", "html")
    return hook


@pytest.fixture
def proxy_url(worker_pool, publisher_site, tmp_path):
    """The URL of an nginx that serves the publisher's site, with the service under /ads/."""
    if not NGINX:
        pytest.skip("nginx is not installed")
    port = find_free_port()
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{
            access_log off; {"".join(f"{module}_temp_path {module};" for module in modules)}
            server {{
                listen 127.0.0.1:{port};
                location / {{ proxy_pass {publisher_site.url}; }}
                location /ads/ {{
                    proxy_pass {worker_pool.urls[0]}/;
                    proxy_set_header Host $http_host;
                    proxy_set_header X-Forwarded-Prefix /ads;
                }}
            }}
        }}""")
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until((tmp_path / "pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def click_ad_in_new_tab(page):
    with page.context.expect_page() as new_page:
        page.click(".adbandit-title")
    return new_page.value


def test_click_opens_the_landing_page_and_counts_once(
    worker_pool, create_placement, advertiser_site, page, open_page
):
    landing_url = advertiser_site.add_page("/spring?from=news&x=%20", "<h1>The shop</h1>")
    placement = create_placement(build_ads("a", url=landing_url))
    open_page(build_slot(placement))
    for _ in range(2):
        landing_page = click_ad_in_new_tab(page)
        expect(landing_page.locator("h1")).to_have_text("The shop")
        assert (landing_page.url, landing_page.evaluate("opener")) == (landing_url, None)
        landing_page.close()
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}


def test_click_after_the_url_was_removed_opens_an_html_page(
    worker_pool, create_placement, advertiser_site, page, open_page
):
    placement = create_placement(build_ads("a", url=advertiser_site.url))
    open_page(build_slot(placement))
    worker_pool.http.patch(f"/placements/{placement}/ads/a", json={"url": None}).raise_for_status()
    landing_page = click_ad_in_new_tab(page)
    landing_page.wait_for_url("**/click/*")
    assert landing_page.evaluate("document.contentType") == "text/html"


def test_click_on_an_ad_without_url_is_reported_without_the_serving_key(
    redis_server, publisher_site, page, render_hook
):
    with ServerProcess("--redis", redis_server.url, ADBANDIT_SERVING_KEY="serving-key") as server:
        settings = {"ads": build_ads("a"), "origins": [publisher_site.url]}
        server.http.put("/placements/top", json=settings).raise_for_status()
        html = render_hook + build_script(server.url) + build_slot("top")
        page.goto(publisher_site.add_page("/", html))
        with page.expect_response("**/click/*") as response:
            page.get_by_text("Sponsored: a").click()
        assert response.value.status == 200
        assert server.http.get("/placements/top/stats").json()["clicks"] == 1


def test_clicks_count_when_speculation_rules_prefetch_the_click_link(
    worker_pool, publisher_site, proxy_url, page, render_hook
):
    publisher_site.add_page("/shop", "<h1>The shop</h1>")
    ads = build_ads("a", url=f"{proxy_url}/shop")
    placement = worker_pool.create_placement(ads, origins=[proxy_url])
    rules = f'<script type="speculationrules">{json.dumps(PREFETCH_ALL_LINKS)}</script>'
    script = build_script(f"{proxy_url}/ads")
    publisher_site.add_page("/", rules + render_hook + script + build_slot(placement))

    def wait_for_prefetches(count):
        wait_until(lambda: worker_pool.get_stats(placement)["ignored"].get("prefetch") == count)

    for visit_count in (1, 2, 3):
        page.goto(proxy_url)
        wait_for_slots(page)
        wait_for_prefetches(visit_count)
        page.click("[data-adbandit] a")
        expect(page.locator("h1")).to_have_text("The shop")
    assert worker_pool.get_counts(placement, "clicks") == {"a": 3}
