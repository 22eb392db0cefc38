"""One timed run of wrk. Every response is checked, and one unexpected response fails the run."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from loadtest.admin import LoadTestError


@dataclass(frozen=True)
class Workload:
    path: str
    body: str = ""  # if empty, the method is GET
    values: Sequence[object] = ("",)  # each replaces the $ in `path` and `body` for one request
    use_values_once: bool = False  # stop after the last value, instead of cycling
    headers: Sequence[str] = ()
    expected_status: int = 200
    expected_text: str = ""  # a substring of every response body
    capture_pattern: str = ""  # a Lua pattern whose match is returned for each response
    connections: int = 64
    rate: float = 0  # requests per second on a fixed schedule; 0 for a closed loop


@dataclass(frozen=True)
class WrkResult:
    response_count: int
    rate: float
    p50_ms: float
    p99_ms: float
    captures: list[str]


def run_wrk(url: str, workload: Workload, duration_s: int) -> WrkResult:
    command = ["wrk", "-t1", f"-c{workload.connections}", f"-d{duration_s}", "--timeout=30"]
    for header in ("Content-Type: application/json", *workload.headers):
        command += ["-H", header]
    command += ["-s", str(Path(__file__).with_suffix(".lua")), url]
    script_variables = {
        "WRK_PATH": workload.path,
        "WRK_BODY": workload.body,
        "WRK_USE_VALUES_ONCE": str(workload.use_values_once),
        "WRK_EXPECTED_STATUS": str(workload.expected_status),
        "WRK_EXPECTED_TEXT": workload.expected_text,
        "WRK_CAPTURE_PATTERN": workload.capture_pattern,
        "WRK_CONNECTIONS": str(workload.connections),
        "WRK_RATE": str(workload.rate),
    }
    with TemporaryDirectory() as directory:
        Path(directory, "values").write_text("".join(f"{value}\n" for value in workload.values))
        process = subprocess.run(
            command,
            cwd=directory,
            env=os.environ | script_variables,
            capture_output=True,
            text=True,
        )
        if process.returncode or process.stderr:
            raise LoadTestError(f"wrk on {url}{workload.path} failed: {process.stderr}")
        captures = Path(directory, "captures").read_text().split()
    response_count, elapsed_s, p50_us, p99_us = map(float, process.stdout.splitlines()[-1].split())
    rate = response_count / elapsed_s if response_count else 0
    return WrkResult(int(response_count), rate, p50_us / 1000, p99_us / 1000, captures)
