"""The options of `adbandit serve`. cli/bootstrap.py starts the service."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from adbandit.cli.options import DEFAULT_DATA, DataDir, PolicyFiles, RedisUrl, validate_log_mb
from adbandit.errors import InvalidInputError

DEFAULT_PORT, MAX_PORT = 8000, 65_535
DEFAULT_WORKER_COUNT = min(os.cpu_count() or 1, 4)


def _build_option(name: str, help: str, *, negatable: bool = False, **settings: Any) -> Any:
    """Declare --name with its environment variable, which --no-name overrides if `negatable`."""
    flags = f"--{name}/--no-{name}" if negatable else f"--{name}"
    return Option(flags, envvar=f"ADBANDIT_{name.upper().replace('-', '_')}", help=help, **settings)


def _parse_port(value: str | int) -> int:
    text = str(value).strip()
    if text.startswith("tcp://"):  # Kubernetes sets ADBANDIT_PORT so for a Service named adbandit
        return DEFAULT_PORT
    if not text.isdecimal() or int(text) > MAX_PORT:
        raise BadParameter(f"{text!r} should be an integer from 0 to {MAX_PORT}")
    return int(text)


def _validate_public_url(url: str | None) -> str | None:
    if not url:
        return None
    from adbandit.domain.validation import validate_http_url

    try:
        validate_http_url(url)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if "?" in url or "#" in url:
        raise BadParameter("should have no query or fragment")
    return url


def serve_ads(
    host: Annotated[str, _build_option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, _build_option("port", "0 selects a free port.", parser=_parse_port, metavar="PORT")
    ] = DEFAULT_PORT,
    workers: Annotated[
        int,
        _build_option("workers", "Processes; by default one per core, up to 4.", min=1, max=256),
    ] = DEFAULT_WORKER_COUNT,
    redis: RedisUrl = None,
    data: DataDir = DEFAULT_DATA,
    ads: Annotated[
        Path | None, _build_option("ads", "An ads file whose changes are applied at startup.")
    ] = None,
    log_mb: Annotated[
        float | None,
        _build_option(
            "log-mb",
            "Raise the store's decision log budget to this many MiB; initially 256.",
            callback=validate_log_mb,
        ),
    ] = None,
    public_url: Annotated[
        str | None,
        _build_option("public-url", "The base URL of click links.", callback=_validate_public_url),
    ] = None,
    is_open: Annotated[
        bool, _build_option("open", "Serve public requests without a key.", negatable=True)
    ] = False,
    policy_file: PolicyFiles = None,
    demo: Annotated[bool, _build_option("demo", "Add sample placements.", negatable=True)] = False,
    traffic: Annotated[
        bool, _build_option("traffic", "With --demo: simulate visitors.", negatable=True)
    ] = False,
) -> None:
    """Serve ads. Without --redis, run an embedded Redis on --data."""
    from adbandit.cli.bootstrap import ServeOptions, run_service

    if traffic and not demo:
        raise InvalidInputError("--traffic needs --demo, since it visits a sample placement")
    run_service(
        ServeOptions(
            host=host,
            port=port,
            worker_count=workers,
            redis_url=redis,
            data_directory=data,
            ads_path=ads,
            log_mb=log_mb,
            public_url=public_url,
            is_open=is_open,
            policy_files=policy_file or [],
            demo=demo,
            traffic=traffic,
        )
    )
