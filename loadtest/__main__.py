"""`python -m loadtest URL`: send load to a temporary placement, and verify its counts."""

import json
import os
import secrets
import sys
from contextlib import ExitStack
from typing import Annotated

import typer
from typer import Argument, Option

from adbandit.errors import AdbanditError
from adbandit.policies import make_policy
from loadtest.admin import AdminClient, LoadTestError
from loadtest.generator import LoadTestConfig, run_load_test
from loadtest.report import build_report, format_report

MAX_VISITS = 50_000_000
EXIT_MISMATCH, EXIT_NOT_RUN, EXIT_ERRORS = 1, 2, 3

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    url: Annotated[str, Argument(help="The service, such as http://127.0.0.1:8000.")],
    rate: Annotated[int, Option(min=1, help="Visits per second, over all processes.")] = 1000,
    seconds: Annotated[float, Option(min=0.1, max=86_400)] = 10,
    ctr: Annotated[str, Option(help="The true CTR of each ad.")] = "0.02,0.04,0.08",
    policy: Annotated[str | None, Option(help="Such as ucb or etc:pulls=500.")] = None,
    click_delay: Annotated[float, Option(min=0, max=600, help="Mean delay, in seconds.")] = 0.2,
    timeout: Annotated[float, Option(min=0.01, max=600, help="Seconds per request.")] = 10,
    processes: Annotated[int, Option(min=1, max=256)] = 2,
    connections: Annotated[int, Option(min=1, max=65_536, help="Limit over all processes.")] = 256,
    placement: Annotated[
        str | None, Option(help="Name the new placement, and keep it after the run.")
    ] = None,
    seed: int = 0,
    as_json: Annotated[bool, Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Send visits with known CTRs on a fixed schedule, then verify the service's counts.

    Set ADBANDIT_ADMIN_KEY, and ADBANDIT_SERVING_KEY if the service has one.
    """
    if not (admin_key := os.environ.get("ADBANDIT_ADMIN_KEY", "").strip()):
        raise LoadTestError("set ADBANDIT_ADMIN_KEY to the service's key; `adbandit key` prints it")
    if not 1 <= rate * seconds <= MAX_VISITS:
        raise LoadTestError(f"--rate times --seconds must be 1 to {MAX_VISITS:,} visits")
    if not url.startswith(("http://", "https://")):
        raise LoadTestError(f"the URL {url} must start with http:// or https://")
    admin = AdminClient(url.rstrip("/"), admin_key)
    config = LoadTestConfig(
        url=admin.url,
        placement=placement or f"loadtest-{secrets.token_hex(4)}",
        ctr_by_ad=_parse_ctrs(ctr),
        rate=rate,
        visit_count=round(rate * seconds),
        mean_click_delay_s=click_delay,
        timeout_s=timeout,
        process_count=min(processes, connections),
        max_connections=connections,
        seed=seed,
        serving_key=os.environ.get("ADBANDIT_SERVING_KEY", "").strip(),
    )
    settings = {"policy": make_policy(policy).settings()} if policy else {}
    existing_placements = admin.send_request("GET", "/placements")["placements"]
    if any(existing["placement"] == placement for existing in existing_placements):
        raise LoadTestError(
            f"placement {placement} exists; synthetic clicks would corrupt its counts"
        )
    admin.put_placement(
        config.placement, {ad: {"title": ad} for ad in config.ctr_by_ad}, **settings
    )
    with ExitStack() as cleanup:
        if not placement:
            cleanup.callback(
                admin.send_request, "DELETE", f"/placements/{config.placement}?purge=true"
            )
        report = build_report(config, run_load_test(config), admin.get_stats(config.placement))
        print(json.dumps(report) if as_json else format_report(report))
    if report["mismatches"] or report["errors"]:
        raise typer.Exit(EXIT_MISMATCH if report["mismatches"] else EXIT_ERRORS)


def _parse_ctrs(text: str) -> dict[str, float]:
    try:
        ctrs = [float(part) for part in text.split(",")]
    except ValueError:
        ctrs = []
    if not ctrs or not all(0 <= ctr <= 1 for ctr in ctrs):
        raise LoadTestError(f"--ctr is {text!r}; use numbers from 0 to 1, such as 0.02,0.04")
    return {f"ad-{index}": ctr for index, ctr in enumerate(ctrs)}


if __name__ == "__main__":
    try:
        app(prog_name="python -m loadtest")
    except AdbanditError as error:
        print(f"loadtest: {error}", file=sys.stderr)
        sys.exit(EXIT_NOT_RUN)
