"""The examples of the context guide and of the policy reference, run as written."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support.paths import read_code_blocks
from tests.support.servers import ServerProcess, run_cli, run_shell_script

CONTEXT_PAGE = "docs/how-to/context.md"


def test_explain_example_reports_targeting(tmp_path):
    (tmp_path / "ads.toml").write_text(*read_code_blocks(CONTEXT_PAGE, "toml"))
    [script] = read_code_blocks(CONTEXT_PAGE, "sh")
    with ServerProcess("--data", tmp_path / "data", "--ads", tmp_path / "ads.toml") as server:
        script = script.replace("http://127.0.0.1:8000", server.url)
        script = script.replace("Bearer $(adbandit key)", server.http.headers["authorization"])
        ads = json.loads(run_shell_script(script, tmp_path))["ads"]
    reasons = {ad["ad_id"]: ad["reason"] for ad in ads}
    assert (reasons["django-hosting"], reasons["newsletter"]) == ("targeting", None)


def test_context_policy_example_is_replayed(tmp_path):
    (tmp_path / "policy.py").write_text(
        read_code_blocks("docs/reference/policies.md", "python")[-1]
    )
    ads, topics = np.random.default_rng(1).choice(["python", "sql"], (2, 2000))
    log = {"ad": ads, "context.topic": topics, "probability": 0.5, "reward": ads == topics}
    pd.DataFrame(log).to_csv(tmp_path / "log.csv", index=False)
    flags = "--policy-file=policy.py", "--policy=match-topic", "--runs=1", "--json"
    process = run_cli("replay", "log.csv", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["results"][0]["ctr"] == pytest.approx(0.9, abs=0.03)
