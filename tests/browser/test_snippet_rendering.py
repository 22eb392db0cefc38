"""How the snippet is served and loaded, and how it renders ads."""

import socket

import pytest
from playwright.sync_api import expect

from tests.support.paths import read_code_blocks
from tests.support.servers import ServerProcess, find_free_port, wait_until
from tests.support.snippet import (
    FALLBACK_TEXT,
    build_ads,
    build_script,
    build_slot,
    get_slot_texts,
    wait_for_slots,
)

LAYERED_CSS = "@layer base { .adbandit-title { font-weight: 300 } }"


def test_one_request_fills_every_slot_with_a_labeled_ad(
    worker_pool, create_placement, advertiser_site, page, open_page
):
    sale = {"title": "Spring sale", "text": "A third off.", "url": advertiser_site.url}
    top = create_placement({"sale": sale | {"image": f"{advertiser_site.url}/banner.svg"}})
    side = create_placement(build_ads("a", "b"))
    methods = []
    page.on("request", lambda request: "/choose" in request.url and methods.append(request.method))

    open_page(build_slot(top) + build_slot(side) * 3)

    texts = get_slot_texts(page)
    assert texts[0] == "Ad\nSpring sale\nA third off."
    assert (sorted(texts[1:3]), texts[3]) == (["Ad\na", "Ad\nb"], FALLBACK_TEXT)
    expect(page.get_by_alt_text("Spring sale")).to_have_js_property("naturalWidth", 300)
    assert page.locator("a").get_attribute("rel") == "sponsored nofollow noopener"
    assert methods == ["POST"]
    assert worker_pool.get_counts(top) == {"sale": 1}
    assert worker_pool.get_counts(side) == {"a": 1, "b": 1}
    assert page.context.cookies() == []
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_markup_in_a_creative_is_rendered_as_text(
    create_placement, advertiser_site, page, open_page
):
    markup = '"><img src=x onerror="window.ran = 1"><script>window.ran = 1</script> &amp; $&'
    url = advertiser_site.url + '/banner.svg"onerror="window.ran=1'
    creative = {"title": markup, "text": markup, "url": url, "image": url}
    open_page(build_slot(create_placement({"a": creative})))
    expect(page.locator("img")).to_have_count(0)  # An image that fails to load is removed.
    assert page.locator(".adbandit-title, .adbandit-text").all_text_contents() == [markup] * 2
    assert page.locator("[data-adbandit] *").count() == 4
    assert page.evaluate("window.ran") is None


def test_non_http_urls_in_a_response_are_not_used(worker_pool, page, open_page):
    url = "javascript:window.ran = 1"
    creative = {"title": "a", "image": url}
    decision = {"decision_id": "x", "creative": creative, "click_url": url, "view_url": url}
    response = {"json": {"decisions": [decision]}, "headers": {"access-control-allow-origin": "*"}}
    page.route("**/choose/batch", lambda route: route.fulfill(**response))
    open_page(build_slot("any"))
    assert page.locator("a").get_attribute("href") == f"{worker_pool.urls[0]}/click/x"
    assert page.locator("img").count() == 0


def test_unlisted_origin_logs_the_cause_and_counts_nothing(
    worker_pool, publisher_site, advertiser_site, page, open_page
):
    placement = worker_pool.create_placement(build_ads("a"), origins=[advertiser_site.url])
    expected_hint = f"is {publisher_site.url} in the placement's"
    with page.expect_console_message(lambda message: expected_hint in message.text):
        open_page(build_slot(placement))
    assert get_slot_texts(page) == [FALLBACK_TEXT]
    assert worker_pool.get_counts(placement) == {"a": 0}


def test_invalid_slot_does_not_affect_the_others(worker_pool, page, open_page):
    listed = worker_pool.create_placement(build_ads("a"), origins=["*"])
    unlisted = worker_pool.create_placement(build_ads("b"))
    open_page("".join(map(build_slot, ["unknown", unlisted, "not an id", listed])))
    assert get_slot_texts(page) == [FALLBACK_TEXT] * 3 + ["Ad\na"]


@pytest.mark.parametrize("failure", ["connection refused", "timeout", "invalid json"])
def test_service_failure_keeps_the_fallback_content(publisher_site, page, open_page, failure):
    listener = "<script>addEventListener('adbandit:empty', e => reason = e.detail.reason)</script>"
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url = {
            "connection refused": f"http://127.0.0.1:{find_free_port()}",
            "timeout": f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}",
            "invalid json": publisher_site.url,
        }[failure]
        open_page(build_slot("sidebar"), f'data-service="{url}" data-timeout-ms="300"', listener)
    assert page.inner_text("body") == f"The news\n{FALLBACK_TEXT}"
    assert page.evaluate("reason") == "unavailable"


def test_creative_without_content_keeps_the_fallback_content(
    create_placement, advertiser_site, page, open_page
):
    image = f"{advertiser_site.url}/banner.svg"
    ads = {"blank": {}, "broken": {"image": f"{advertiser_site.url}/missing.svg"}}
    ads |= {"image": {"image": image}, "described": {"image": image, "data": {"alt": "A sun"}}}
    placement = create_placement(ads)
    slots = [build_slot(placement, f'data-include="{ad_id}"') for ad_id in ads]
    open_page("".join(slots), 'data-label="Anzeige"')
    assert get_slot_texts(page) == [FALLBACK_TEXT] * 2 + ["Anzeige"] * 2
    alt_texts = [image.get_attribute("alt") for image in page.locator("img").all()]
    assert alt_texts == ["Anzeige", "A sun"]


@pytest.mark.parametrize(
    ("ad", "expected_text"),
    [
        ({"title": "Sale"}, "Sponsored: Sale"),
        ({"text": "A third off", "url": "https://shop.example/"}, "Sponsored: A third off"),
        ({"data": {"sku": 1}}, "Sponsored"),
    ],
)
def test_documented_render_hook_handles_missing_fields(
    worker_pool, create_placement, page, open_page, ad, expected_text
):
    _, hook = read_code_blocks("docs/how-to/embed-ads.md", "html")
    placement = create_placement({"a": ad})
    open_page(build_slot(placement), head=hook)
    assert get_slot_texts(page) == [expected_text]
    assert "undefined" not in page.inner_html("[data-adbandit]")
    assert page.locator("[data-adbandit] [href]").count() == int("url" in ad)
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


def test_strict_content_security_policy_reports_no_violation(
    worker_pool, create_placement, page, open_page
):
    url = worker_pool.urls[0]
    policy = f"default-src 'none'; script-src {url}; connect-src {url}"
    policy += "; require-trusted-types-for 'script'"
    page.add_init_script(
        "violations = []; addEventListener('securitypolicyviolation', e => violations.push(e))"
    )
    head = f'<meta http-equiv="content-security-policy" content="{policy}">'
    open_page(build_slot(create_placement(build_ads("a"))), head=head)
    expect(page.locator(".adbandit-title")).to_have_css("font-weight", "700")
    assert page.evaluate("violations.length") == 0


@pytest.mark.parametrize("source", ["inline", "cross-origin link", "inline with nonce"])
def test_page_css_in_a_layer_overrides_the_default_styles(
    create_placement, advertiser_site, page, open_page, source
):
    nonce_policy = """<meta http-equiv="content-security-policy" content="style-src 'nonce-n'">"""
    link_url = advertiser_site.add_page("/site.css", LAYERED_CSS)
    head = {
        "inline": f"<style>{LAYERED_CSS}</style>",
        "cross-origin link": f'<link rel="stylesheet" href="{link_url}"><script>0</script>',
        "inline with nonce": f'{nonce_policy}<style nonce="n">{LAYERED_CSS}</style>',
    }[source]
    open_page(build_slot(create_placement(build_ads("a"))), 'nonce="n"', head)
    expect(page.locator(".adbandit-title")).to_have_css("font-weight", "300")
    expect(page.locator(".adbandit-label")).to_have_css("opacity", "0.75")


def test_ad_in_a_shadow_root_is_styled_and_viewed(worker_pool, create_placement, page, open_page):
    placement = create_placement(build_ads("a"))
    open_page('<div id="host"></div>')
    page.evaluate(
        """html => {
            host.attachShadow({ mode: "open" }).innerHTML = html;
            return adbandit.fill(host.shadowRoot);
        }""",
        build_slot(placement),
    )
    expect(page.locator(".adbandit-title")).to_have_css("font-weight", "700")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


def test_snippet_loads_as_a_module(create_placement, page, open_page):
    open_page(build_slot(create_placement(build_ads("a"))), 'type="module" data-label="Anzeige"')
    assert get_slot_texts(page) == ["Anzeige\na"]


def test_snippet_loads_through_an_import(worker_pool, create_placement, publisher_site, page):
    script = f'<script type="module">import "{worker_pool.urls[0]}/adbandit.js"</script>'
    page.goto(publisher_site.add_page("/", build_slot(create_placement(build_ads("a"))) + script))
    expect(page.locator(".adbandit-title")).to_have_text("a")


def test_prerendered_page_requests_ads_only_after_activation(
    worker_pool, create_placement, publisher_site, page
):
    placement = create_placement(build_ads("a"))
    html = build_slot(placement) + build_script(worker_pool.urls[0], "")
    # Playwright disables real prerendering.
    page.add_init_script("Object.defineProperty(document, 'prerendering', {value: true})")
    page.goto(publisher_site.add_page("/", html), wait_until="networkidle")
    assert worker_pool.get_counts(placement) == {"a": 0}
    page.evaluate("document.dispatchEvent(new Event('prerenderingchange'))")
    wait_for_slots(page)
    assert worker_pool.get_counts(placement) == {"a": 1}


def test_demo_page_records_views_and_clicks(page, tmp_path):
    with ServerProcess("--data", tmp_path, "--demo") as server:
        page.goto(server.url)
        wait_for_slots(page)
        assert (page.url, page.locator(".adbandit-ad").count()) == (f"{server.url}/demo", 5)
        page.click("main .adbandit-ad")
        for event in ("default: clicked", "default: viewed"):
            expect(page.locator("#events")).to_contain_text(event)
        assert server.http.get("/placements/default/stats").json()["clicks"] == 1
        assert server.http.get("/placements/etc/stats").json()["views"] == 0
        page.get_by_label("topic").select_option("cooking")  # No ad targets this topic.
        expect(page.locator("#topic-slot .adbandit-title")).to_have_text("Free shipping")


def test_demo_page_is_disabled_by_default(worker_pool):
    assert worker_pool.http.get("/demo").json()["code"] == "not_found"


def test_snippet_is_small_and_cacheable(worker_pool):
    response = worker_pool.http.get("/adbandit.js")
    assert response.headers["content-type"].startswith("text/javascript")
    assert "max-age=3600" in response.headers["cache-control"]
    assert response.num_bytes_downloaded < 7000
    uncompressed = worker_pool.http.get("/adbandit.js", headers={"accept-encoding": "identity"})
    assert "content-encoding" not in uncompressed.headers
    assert uncompressed.content == response.content
    cached = worker_pool.http.get(
        "/adbandit.js", headers={"if-none-match": response.headers["etag"]}
    )
    assert (cached.status_code, cached.content) == (304, b"")
