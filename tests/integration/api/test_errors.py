"""Each error response has a status, a code and a detail, and changes no count."""

import json
import socket
import time

import httpx
import pytest

from tests.support.servers import ServerProcess


def assert_error(response, status, code, expected_text=""):
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.json().keys() == {"code", "detail", *(["errors"] if status == 422 else [])}
    assert expected_text in response.json()["detail"]
    assert response.headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "expected_text"),
    [
        ("/feedback", '{"decision_id": "made-up"}', 400, "invalid_decision_id", "decision_id"),
        ("/feedback", '{"decision_id": "ID="}', 400, "invalid_decision_id", ""),
        ("/feedback", '{"decision_id": "xID"}', 400, "invalid_decision_id", ""),
        ("/choose", '{"placement": "nowhere"}', 404, "unknown_placement", "nowhere"),
        ("/choose", '{"placement": "NAME"}' + " " * 70_000, 413, "body_too_large", "65,536"),
        ("/choose", '{"placement": "NAME"', 422, "invalid_input", "JSON"),
        ("/choose", '{"placement": "a}b"}', 422, "invalid_input", "placement"),
        ("/choose", '{"placement": "\\ud800"}', 422, "invalid_input", ""),
        ("/choose", "[" * 60_000, 422, "invalid_input", ""),
        ("/choose?placement=NAME&colour=red", "", 422, "invalid_input", "colour"),
        ("/choose?placement=other", '{"placement": "NAME"}', 422, "invalid_input", "twice"),
        ("/feedback", "", 422, "invalid_input", "decision_id"),
        ("/feedback", '{"decision_id": "ID", "clicked": false}', 422, "invalid_input", "clicked"),
        ("/feedback", '{"decision_id": "ID", "reward": "1"}', 422, "invalid_input", "reward"),
        ("/feedback", '{"decision_id": "ID", "reward": true}', 422, "invalid_input", "reward"),
        ("/feedback", '{"decision_id": "ID", "reward": 1.5}', 422, "invalid_input", "reward"),
        ("/feedback", '{"decision_id": "ID", "reward": NaN}', 422, "invalid_input", "reward"),
        ("/placements/NAME/reset?purge=maybe", "", 422, "invalid_input", "purge"),
        ("/placements/NAME/stats", "", 405, "method_not_allowed", "POST"),
        ("/elsewhere", "", 404, "not_found", "/elsewhere"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_request_changes_no_count(worker_pool, path, body, status, code, expected_text):
    placement = worker_pool.create_placement("a")
    decision_id = worker_pool.choose_ad(placement)["decision_id"]
    body = body.replace("NAME", placement).replace("ID", decision_id)
    response = worker_pool.http.post(path.replace("NAME", placement), content=body)
    assert_error(response, status, code, expected_text)
    stats = worker_pool.get_stats(placement)
    assert (stats["impressions"], stats["clicks"]) == (1, 0)


def test_any_single_character_edit_invalidates_a_decision_id(worker_pool):
    placement = worker_pool.create_placement("a")
    valid_id = worker_pool.choose_ad(placement)["decision_id"]
    for index, character in enumerate(valid_id):
        edited = valid_id[:index] + ("B" if character == "A" else "A") + valid_id[index + 1 :]
        assert worker_pool.send_feedback({"decision_id": edited}).status_code == 400


def test_chunked_body_has_the_same_size_limit(worker_pool):
    response = worker_pool.http.post("/choose", content=(b" " * 10_000 for _ in range(8)))
    assert_error(response, 413, "body_too_large")


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", "Basic test-admin-key", "Bearer é"])
@pytest.mark.parametrize(("method", "path"), [("GET", ""), ("DELETE", "/{}"), ("PUT", "/{}")])
def test_admin_api_requires_a_key(worker_pool, authorization, method, path):
    placement = worker_pool.create_placement("a")
    url = f"{worker_pool.urls[0]}/placements{path.format(placement)}"
    response = httpx.request(method, url, headers={"authorization": authorization.encode()})
    assert_error(response, 401, "unauthorized", "key")
    assert worker_pool.get_counts(placement) == {"a": 0}


def test_reward_window_at_decision_time_applies(worker_pool):
    placement = worker_pool.create_placement("a", reward_window_s=60)
    worker_pool.set_clock(time.time() - 62)
    decision = worker_pool.choose_ad(placement)
    worker_pool.http.patch(f"/placements/{placement}", json={"reward_window_s": 9999})
    assert_error(worker_pool.send_feedback(decision), 410, "decision_expired", "window")
    assert worker_pool.get_stats(placement)["clicks"] == 0


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/reset"), ("DELETE", ""), ("DELETE", "?purge=true"), ("DELETE", "/ads/a")],
)
def test_feedback_from_before_reset_or_delete_gets_410(worker_pool, method, path):
    placement = worker_pool.create_placement("a")
    decision = worker_pool.choose_ad(placement)
    worker_pool.http.request(method, f"/placements/{placement}{path}").raise_for_status()
    assert_error(worker_pool.send_feedback(decision), 410, "decision_expired")
    worker_pool.http.put(f"/placements/{placement}", json={"ads": {"a": {}}})
    assert_error(worker_pool.send_feedback(decision), 410, "decision_expired")
    assert worker_pool.get_counts(placement) == {"a": 0}
    assert worker_pool.get_counts(placement, "clicks") == {"a": 0}


def test_zero_reward_does_not_consume_the_first_click(worker_pool):
    placement = worker_pool.create_placement("a")
    decision = worker_pool.choose_ad(placement)
    statuses = [
        worker_pool.send_feedback(decision, reward).json()["status"] for reward in (0, 0.25, 1, 0)
    ]
    assert statuses == ["ignored", "recorded", "duplicate", "ignored"]
    assert worker_pool.get_counts(placement, "reward") == {"a": 0.25}


def test_post_reads_placement_from_query(worker_pool):
    placement = worker_pool.create_placement("ab")
    response = worker_pool.http.post(f"/choose?placement={placement}", json={"exclude": ["a"]})
    assert response.json()["ad_id"] == "b"


def send_raw_segments(worker_pool, *segments):
    """Send raw bytes, and return the JSON of each response until the connection closes."""
    address = ("127.0.0.1", httpx.URL(worker_pool.urls[0]).port)
    with socket.create_connection(address, 10) as connection:
        for segment in segments:
            connection.sendall(segment)
            time.sleep(0.05)
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    return [json.loads(response.partition(b"\r\n\r\n")[2]) for response in responses]


@pytest.mark.parametrize("split_index", [0, 30, -5])
def test_h2c_upgrade_is_declined_and_body_is_read(worker_pool, split_index):
    placement = worker_pool.create_placement("ab")

    def build_request(ad, headers):
        body = json.dumps({"placement": placement, "include": [ad]})
        headers += f"\r\nHost: x\r\nContent-Length: {len(body)}"
        return f"POST /choose HTTP/1.1\r\n{headers}\r\n\r\n{body}"

    upgrade_request = build_request(
        "a", "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c"
    ).encode()
    pipelined = (
        build_request("b", "Accept: */*") + build_request("a", "Connection: close")
    ).encode()
    responses = send_raw_segments(
        worker_pool, upgrade_request[:split_index], upgrade_request[split_index:], pipelined
    )
    assert [response["ad_id"] for response in responses] == ["a", "b", "a"]
    assert worker_pool.get_counts(placement) == {"a": 2, "b": 1}


def test_malformed_http_gets_a_json_error(worker_pool):
    [response] = send_raw_segments(
        worker_pool, "GET /choose?user=é HTTP/1.1\r\nHost: x\r\n\r\n".encode()
    )
    assert response["code"] == "invalid_request"


@pytest.mark.parametrize(
    ("method", "path", "expected_keys"),
    [
        ("GET", "/report", "the read key or the admin key"),
        ("GET", "/metrics", "the read key or the admin key"),
        ("DELETE", "/placements/p", "needs the admin key"),
    ],
)
def test_401_names_every_sufficient_key(worker_pool, method, path, expected_keys):
    response = httpx.request(method, worker_pool.urls[0] + path)
    assert_error(response, 401, "unauthorized", expected_keys)


@pytest.mark.parametrize(("method", "path"), [("POST", "/choose"), ("PUT", "/placements/p/ads/a")])
def test_422_lists_every_field_and_counts_those_omitted_from_detail(worker_pool, method, path):
    path = path.replace("/p/", f"/{worker_pool.create_placement('a')}/")
    fields = [f"field_{index}" for index in range(9)]
    response = worker_pool.http.request(method, path, json=dict.fromkeys(fields, 1))
    assert_error(response, 422, "invalid_input", "field_4: unknown field; and 4 more")
    expected_errors = [{"field": field, "message": "unknown field"} for field in fields]
    assert response.json()["errors"] == expected_errors


def test_422_from_a_query_parameter_names_the_field(worker_pool):
    [error] = worker_pool.http.get("/report?by=century").json()["errors"]
    assert error["field"] == "by" and "'century'" in error["message"]


@pytest.mark.parametrize("query", ["exclude=hat,%20socks", "exclude=+hat+,&exclude=socks%09"])
def test_whitespace_around_list_items_is_ignored(worker_pool, query):
    placement = worker_pool.create_placement(["hat", "socks"])
    response = worker_pool.http.get(f"/choose?placement={placement}&{query}")
    assert response.json()["reason"] == "no_eligible_ad"


def test_empty_exclude_of_a_slot_keeps_the_exclude_of_the_batch(worker_pool):
    slot = {"placement": worker_pool.create_placement("a"), "exclude": []}
    response = worker_pool.http.post("/choose/batch", json={"slots": [slot], "exclude": ["a"]})
    assert response.json()["decisions"][0]["reason"] == "no_eligible_ad"


FAILING_POLICY = """
from adbandit.policies import Policy

class Failing(Policy):
    name = "failing"

    def probabilities(self, counts, eligible, rng):
        return 1 / 0
"""


def test_exception_in_a_user_policy_is_attributed_to_it(tmp_path):
    policy_path = tmp_path / "failing.py"
    policy_path.write_text(FAILING_POLICY)
    with ServerProcess("--data", tmp_path / "data", "--policy-file", policy_path) as server:
        settings = {"policy": "failing", "ads": {"a": {}, "b": {}}}
        server.http.put("/placements/default", json=settings).raise_for_status()
        for path in ("/choose", "/placements/default/stats", "/placements/default/explain"):
            response = server.http.get(path, headers={"connection": "close"})
            assert_error(response, 500, "policy_failed", "ZeroDivisionError in failing.py, line 8")
