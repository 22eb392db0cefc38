"""`adbandit export`."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from adbandit.cli.log_options import name_flags_in_errors
from adbandit.cli.options import DEFAULT_DATA, AsJson, DataDir, RedisUrl, ServiceUrl
from adbandit.formatting import format_count

if TYPE_CHECKING:
    from adbandit.cli.target import Target

SINCE_HELP = "From this date or time, in the placement's time zone."
UNTIL_HELP = "Up to this time, or to the end of this date."


def export_log(
    placement: Annotated[str, Argument(help="The placement to export.")],
    out: Annotated[Path, Option(help="A .csv, .csv.gz, .jsonl or .parquet file.")],
    since: Annotated[str | None, Option(help=SINCE_HELP)] = None,
    until: Annotated[str | None, Option(help=UNTIL_HELP)] = None,
    url: ServiceUrl = None,
    redis: RedisUrl = None,
    data: DataDir = DEFAULT_DATA,
    as_json: AsJson = False,
) -> None:
    """Write the decision log, with its rewards."""
    from adbandit.cli.progress import show_progress_bar
    from adbandit.cli.storage import run_store_operation
    from adbandit.cli.target import Target
    from adbandit.offline.export.runner import ExportResult, export_decisions

    with name_flags_in_errors(), show_progress_bar("exporting") as progress:
        if url:
            query = {"since": since, "until": until}
            result = ExportResult(
                **_download_export(Target(url, redis, data), placement, query, out)
            )
        else:
            result = run_store_operation(
                redis,
                data,
                lambda client: export_decisions(client, placement, out, since, until, progress),
            )
    decisions = format_count(result.rows, "decision")
    summary = f"Wrote {decisions} to {out}; {result.open_rows:,} can still get a reward."
    print(json.dumps(result._asdict()) if as_json else summary)
    if result.warning:
        print(f"adbandit: {result.warning}", file=sys.stderr)


def _download_export(target: Target, placement: str, query: dict[str, Any], out: Path) -> Any:
    """Stream the service's export to `out`, atomically, and return its `ExportResult` as JSON."""
    from adbandit.offline.io.formats import TABLE_SUFFIXES, validate_output_path

    validate_output_path(out, TABLE_SUFFIXES)
    suffix = next(suffix for suffix in TABLE_SUFFIXES if out.name.lower().endswith(suffix))
    path = f"/placements/{placement}/export"
    with (
        target.open_response("GET", path, query | {"format": suffix[1:]}) as response,
        TemporaryDirectory(prefix=".adbandit-", dir=out.parent) as directory,
    ):
        temporary_path = Path(directory, "export")
        with temporary_path.open("wb") as file:
            file.writelines(response.iter_bytes())
        temporary_path.replace(out)
        return json.loads(response.headers["x-export-result"])
