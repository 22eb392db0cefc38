"""Starts the servers and commands of one benchmark section, and cleans up after them."""

import secrets
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from loadtest.admin import LoadTestError
from loadtest.bench.server import BenchmarkServer
from tests.support.servers import RedisServer, ServerProcess, build_environment


@dataclass(frozen=True)
class BenchmarkSettings:
    duration_s: int = 1
    round_count: int = 1
    user_count: int = 0
    executable: Path | None = None  # another installation's `adbandit`; None for this one


class BenchmarkHarness(ExitStack):
    def __init__(self, settings: BenchmarkSettings) -> None:
        super().__init__()
        self.settings = settings
        self.directory = Path(self.enter_context(TemporaryDirectory()))
        self.data_directory = self.directory / "data"
        executable = settings.executable
        self.python = str(executable.with_name("python")) if executable else sys.executable
        self.adbandit_command = (self.python, "-m", "adbandit")

    @cached_property
    def redis(self) -> RedisServer:
        """A Redis without persistence, shared by the service and the baselines."""
        return self.enter_context(RedisServer())

    def start_service(self, workers: int = 1, redis_url: str | None = None) -> BenchmarkServer:
        return self._start_server(
            self.adbandit_command, "--redis", redis_url or self.redis.url, workers=workers
        )

    def start_embedded_service(self, **variables: str) -> BenchmarkServer:
        return self._start_server(self.adbandit_command, "--data", self.data_directory, **variables)

    def start_baseline(self, name: str) -> BenchmarkServer:
        command = sys.executable, Path(__file__).with_name("baselines.py"), name
        return self._start_server(command, BASELINE_REDIS=self.redis.url)

    def _start_server(
        self, command: Sequence[object], *arguments: object, workers: int = 1, **variables: str
    ) -> BenchmarkServer:
        admin_key = secrets.token_hex()
        variables |= {"ADBANDIT_ADMIN_KEY": admin_key}
        log_path = self.directory / f"{secrets.token_hex(4)}.log"
        with log_path.open("w") as log:
            try:
                process = ServerProcess(
                    *arguments, workers=workers, command=command, stderr=log, **variables
                )
            except ChildProcessError as error:
                raise LoadTestError(f"{error}\n{log_path.read_text()}") from None
        self.enter_context(process)
        return BenchmarkServer(process.url, admin_key, process, self.settings.duration_s)

    def run_command(self, *command: object) -> tuple[float, str]:
        """Return the elapsed seconds and the stdout. Bytecode is cached, as in an installation."""
        started_at = perf_counter()
        process = subprocess.run(
            list(map(str, command)),
            cwd=self.directory,
            env=build_environment(PYTHONDONTWRITEBYTECODE=""),
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise LoadTestError(f"{' '.join(map(str, command))} failed: {process.stderr}")
        return perf_counter() - started_at, process.stdout

    def time_cli(self, *arguments: object) -> float:
        elapsed_s, _ = self.run_command(*self.adbandit_command, *arguments)
        return elapsed_s
