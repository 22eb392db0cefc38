"""The responses conform to the OpenAPI description, and its examples work."""

import subprocess
import sys
from pathlib import Path

import pytest

from adbandit.api.schemas.responses import Explanation, PlacementStatistics
from tests.support.servers import ADMIN_KEY, ServerProcess

SCHEMATHESIS_CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


@pytest.fixture
def server(tmp_path):
    with ServerProcess("--data", tmp_path / "data", "--demo") as server:
        yield server


def list_operations(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [(method, path, paths[path][method]) for path in paths for method in paths[path]]


def test_schemathesis_finds_no_server_error_or_nonconforming_response(server, tmp_path):
    # DELETE runs last, because most other requests need an existing placement.
    for selection in ("--exclude-method=DELETE", "--include-method=DELETE"):
        command = [Path(sys.executable).parent / "st", "run", f"{server.url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {ADMIN_KEY}", selection]
        command += [f"--checks={','.join(SCHEMATHESIS_CHECKS)}", "--max-redirects=0"]
        command += ["--exclude-path=/placements/{placement}/export"]  # a process for each request
        command += ["--seed=1", "--max-examples=15", "--phases=examples,coverage,fuzzing"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]


def test_every_json_response_references_a_model(server):
    operations = list_operations(server)
    assert len(operations) > 20
    for method, path, operation in operations:
        assert "default" in operation["responses"], (method, path)
        for response in operation["responses"].values():
            if content := response.get("content", {}).get("application/json"):
                assert "$ref" in content["schema"], (method, path)


def test_request_examples_succeed(server):
    example_count = 0
    for method, path, operation in sorted(
        list_operations(server), key=lambda item: item[0] == "patch"
    ):
        if "requestBody" in operation:
            content = operation["requestBody"]["content"]["application/json"]
            body = content["examples"]["example"]["value"]
            for field in body.keys() & {"decision_id", "click_id"}:
                body[field] = server.http.get("/choose").json()["decision_id"]
            url = path.format(placement="default", ad="spring-sale", campaign="acme-spring")
            assert server.http.request(method, url, json=body).status_code == 200
            example_count += 1
    assert example_count >= 7


@pytest.mark.parametrize(
    "settings",
    [{"policy": "etc:pulls=2", "holdout": 0.5}, {"policy": "linucb", "features": ["topic"]}, {}],
)
def test_populated_stats_and_explanation_match_their_models(worker_pool, settings):
    placement = worker_pool.create_placement("ab", segments=["s"], **settings)
    for _ in range(8):
        decision = worker_pool.choose_ad(placement, segment="s", context={"topic": "sql"})
        worker_pool.send_feedback(decision)
    for path, model in {"stats": PlacementStatistics, "explain": Explanation}.items():
        response = worker_pool.http.get(f"/placements/{placement}/{path}")
        parsed = model.model_validate_json(response.content, strict=True)
        # The round trip drops any field that the model does not declare.
        assert parsed.model_dump(mode="json", exclude_unset=True) == response.json()
