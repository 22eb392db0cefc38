"""The nginx configuration of the deployment guide, run as documented."""

import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from tests.support.paths import read_code_blocks
from tests.support.servers import BROWSER_USER_AGENT, ServerProcess, find_free_port, wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def server(tmp_path):
    with ServerProcess("--data", tmp_path / "data", "--demo") as server:
        yield server


@pytest.fixture
def proxy_url(server, certificate, tmp_path):
    certificate_path, key_path = certificate
    port, site_config = find_free_port(), read_code_blocks("docs/how-to/deploy.md", "nginx")[0]
    for documented_value, test_value in {
        "127.0.0.1:8000": server.url.removeprefix("http://"),
        "443": f"127.0.0.1:{port}",
        "/etc/ssl/ads.example.pem": certificate_path,
        "/etc/ssl/ads.example.key": key_path,
    }.items():
        site_config = site_config.replace(f" {documented_value}", f" {test_value}")
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = "".join(f"{module}_temp_path {module};" for module in modules)
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {temp_paths} {site_config} }}"
    )
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "log"]) as nginx:
        try:
            wait_until(lambda: is_listening(port))
            yield f"https://127.0.0.1:{port}"
        finally:
            nginx.terminate()


def test_only_a_listed_origin_is_served_and_links_use_https(server, proxy_url, certificate):
    ssl_context = ssl.create_default_context(cafile=certificate[0])
    with httpx.Client(
        base_url=proxy_url, verify=ssl_context, headers={"user-agent": BROWSER_USER_AGENT}
    ) as browser:
        assert browser.post("/choose").status_code == browser.post("/feedback").status_code == 401
        assert browser.post("/choose", headers={"origin": proxy_url}).status_code == 403
        server.http.patch("/placements/default", json={"origins": [proxy_url]}).raise_for_status()
        decision = browser.post("/choose", headers={"origin": proxy_url}).json()
        assert decision["click_url"].startswith(f"{proxy_url}/click/")
        assert browser.get(decision["click_url"]).status_code == 302
    assert server.http.get("/placements/default/stats").json()["clicks"] == 1
