"""The code examples of the guides and the HTTP reference, run as written."""
# ruff: noqa: F811

import json
import re
import shutil
import socket
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from adbandit.domain.eligibility.registry import RULE_CLASSES
from adbandit.domain.settings import AdSettings, PlacementSettings
from tests.support.browser import Site, chromium, page  # noqa: F401
from tests.support.paths import ROOT, read_code_blocks
from tests.support.servers import (
    ADMIN_HEADERS,
    ADMIN_KEY,
    BROWSER_USER_AGENT,
    ServerProcess,
    build_environment,
    find_free_port,
    run_shell_script,
    wait_until,
)

DEPLOY_PAGE = "docs/how-to/deploy.md"
EMBED_PAGE = "docs/how-to/embed-ads.md"
MANAGE_PAGE = "docs/how-to/manage-ads.md"
SERVING_KEY = "test-serving-key"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("docs")


@pytest.fixture(scope="module")
def server(directory):
    """A server with the ads file of the guide."""
    (directory / "ads.toml").write_text(read_code_blocks(MANAGE_PAGE, "toml")[0])
    flags = "--data", directory / "data", "--ads", directory / "ads.toml"
    with ServerProcess(*flags, ADBANDIT_SERVING_KEY=SERVING_KEY) as server:
        yield server


def test_apply_and_explain_examples_print_documented_output(server, directory):
    script = "".join(read_code_blocks(MANAGE_PAGE, "sh"))
    script = script.replace("http://127.0.0.1:8000", server.url)
    output = run_shell_script(script, directory, ADBANDIT_DATA="data", ADBANDIT_ADMIN_KEY=ADMIN_KEY)
    *apply_lines, explanation = output.splitlines()
    assert apply_lines == ["0 changes to make; nothing was applied.", "0 changes applied."]
    assert json.loads(explanation) == json.loads(*read_code_blocks(MANAGE_PAGE, "json"))


def test_batch_example_returns_documented_fields(worker_pool):
    example_decision, batch = map(
        json.loads, read_code_blocks("docs/reference/http-api.md", "json")
    )
    ads = dict.fromkeys("ab", example_decision["creative"])
    for placement in ("top", "side"):
        worker_pool.http.put(f"/placements/{placement}", json={"ads": ads}).raise_for_status()
    decisions = worker_pool.http.post("/choose/batch", json=batch).json()["decisions"]
    assert [list(decision) for decision in decisions] == [list(example_decision)] * 3


def test_every_field_and_reason_is_documented():
    reasons = {rule.reason for rule in RULE_CLASSES}
    text = "".join(page.read_text() for page in ROOT.glob("docs/*/*.md"))
    names = {*AdSettings.model_fields, *PlacementSettings.model_fields, *reasons}
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("language", "interpreter", "call", "link_field", "fallback_link"),
    [
        (
            "python",
            [sys.executable, "-c"],
            "import json; print(json.dumps(sidebar_ad(os.environ['VISITOR_AGENT'])))",
            "link",
            "/newsletter",
        ),
        (
            "js",
            ["node", "-e"],
            "sidebarAd(process.env.VISITOR_AGENT).then(ad => console.log(JSON.stringify(ad)))",
            "link",
            "/newsletter",
        ),
        ("sh", ["sh", "-c"], "", "click_url", None),
    ],
    ids=["python", "js", "sh"],
)
def test_server_side_example_returns_ad_or_fallback(
    server, language, interpreter, call, link_field, fallback_link
):
    if not shutil.which(program := "curl" if language == "sh" else interpreter[0]):
        pytest.skip(f"{program} is not on PATH")
    [code] = read_code_blocks(EMBED_PAGE, language)

    def request_link(code, url, user_agent):
        environment = build_environment(
            ADS_URL=url, ADBANDIT_SERVING_KEY=SERVING_KEY, VISITOR_AGENT=user_agent
        )
        output = subprocess.check_output([*interpreter, code + call], env=environment, timeout=60)
        return json.loads(output).get(link_field)

    def count_crawler_requests():
        return server.http.get("/placements/sidebar/stats").json()["ignored"].get("crawler", 0)

    # The documented 0.3 s timeout could expire on a loaded test machine.
    long_timeout_code = code.replace("0.3", "30").replace("(300)", "(30000)")
    initial_crawler_count = count_crawler_requests()
    link = request_link(long_timeout_code, server.url, BROWSER_USER_AGENT)
    assert link.startswith(f"{server.url}/click/sidebar.")
    assert request_link(long_timeout_code, server.url, "Googlebot/2.1") == fallback_link
    assert count_crawler_requests() == initial_crawler_count + 1
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        unresponsive_url = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        assert request_link(code, unresponsive_url, BROWSER_USER_AGENT) == fallback_link


@pytest.fixture
def proxy_url(worker_pool, tmp_path):
    """The URL of a worker behind the documented nginx configuration, under the prefix /ads."""
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH")
    [site_config], port = read_code_blocks(DEPLOY_PAGE, "nginx"), find_free_port()
    prefix_directive = re.search("`(proxy_set_header .*?)`", (ROOT / DEPLOY_PAGE).read_text())[1]
    directives = re.search("location / {(.*?)}", site_config, re.DOTALL)[1]
    directives = directives.replace("http://adbandit", f"{worker_pool.urls[0]}/") + prefix_directive
    modules = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temp_paths = "".join(f"{module}_temp_path {module};" for module in modules)
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{
            access_log off; {temp_paths}
            server {{ listen 127.0.0.1:{port}; location /ads/ {{ {directives} }} }}
        }}
    """)
    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until((tmp_path / "pid").exists)
            yield f"http://127.0.0.1:{port}/ads"
        finally:
            process.terminate()


def test_links_include_proxy_prefix(worker_pool, proxy_url, browser_client):
    placement = worker_pool.create_placement({"a": {"url": "https://shop.example/"}})
    body = {"placement": placement}
    decision = httpx.post(f"{proxy_url}/choose", json=body, headers=ADMIN_HEADERS).json()
    assert decision["click_url"] == f"{proxy_url}/click/{decision['decision_id']}"
    assert browser_client.get(decision["click_url"]).headers["location"] == "https://shop.example/"
    assert browser_client.get(decision["view_url"]).json() == {"status": "recorded"}
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}


def test_render_hook_example_works_through_proxy(worker_pool, proxy_url, page):
    snippet, render_hook = read_code_blocks(EMBED_PAGE, "html")
    with Site() as site:
        ad = {"title": "<b>Sale</b>", "url": site.add_page("/shop", "<h1>The shop</h1>")}
        placement = worker_pool.create_placement({"a": ad}, origins=[site.url])
        snippet = snippet.replace("https://ads.example", proxy_url).replace("sidebar", placement)
        page.goto(site.add_page("/", render_hook + snippet))
        expect(page.locator("[data-adbandit]")).to_have_text("Sponsored: <b>Sale</b>")
        wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})
        page.click("a")
        expect(page.locator("h1")).to_have_text("The shop")
    assert worker_pool.get_counts(placement, "clicks") == {"a": 1}
