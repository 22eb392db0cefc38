"""Redis and `adbandit` as subprocesses on loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import redis

from adbandit.storage.redis.embedded import find_server

ADBANDIT_COMMAND = (sys.executable, "-m", "adbandit")
ADMIN_KEY = "test-admin-key"
ADMIN_HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}
BROWSER_USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0"


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_environment(**variables):
    """Return the environment plus `variables`, without inherited ADBANDIT_* settings.

    Those could point a subprocess at a production store.
    """
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("ADBANDIT_")}
    return inherited | variables


def run_cli(*arguments, cwd=None, **variables):
    return subprocess.run(
        [*ADBANDIT_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=build_environment(**variables),
        timeout=120,
    )


def run_shell_script(script, cwd, **variables):
    """Run `script` with `adbandit` on PATH, assert that it succeeds, and return its stdout."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = build_environment(PATH=path, **variables)
    result = subprocess.run(
        ["sh", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


class RedisServer:
    """A Redis server whose port and data directory persist across `kill` and `start`."""

    def __init__(self, *options):
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        self.port = find_free_port()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self.start()

    def start(self):
        command = [find_server(), *self._build_arguments()]
        self.process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._responds_to_ping)

    def _build_arguments(self):
        return ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options]

    def _responds_to_ping(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.client.close()
        self.kill()
        self._temporary_directory.cleanup()


class ServerProcess:
    """`adbandit serve` on a free port. `http` is a client that sends the admin key.

    `startup_output` is the stdout up to and including the line with the URL.
    """

    def __init__(self, *arguments, workers=1, command=ADBANDIT_COMMAND, stderr=None, **variables):
        self.process = subprocess.Popen(
            [*command, "serve", "--port=0", f"--workers={workers}", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=build_environment(**{"ADBANDIT_ADMIN_KEY": ADMIN_KEY} | variables),
            start_new_session=True,
        )
        self.startup_output = ""
        while not (match := re.search(r"serving on (http://\S+)", self.startup_output)):
            line = self.process.stdout.readline()
            if not line:
                status = self.process.wait()
                raise ChildProcessError(f"serve exited with status {status}: {self.startup_output}")
            self.startup_output += line
        self.url = match[1]
        self.http = httpx.Client(base_url=self.url, headers=ADMIN_HEADERS, timeout=30)

    def get_child_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get_workers(self):
        return [
            child
            for child in self.get_child_processes()
            if "spawn_main" in " ".join(child.cmdline())
        ]

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.http.close()
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.stop()
        self.process.stdout.close()
