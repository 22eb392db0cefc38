"""`adbandit apply`."""

import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from adbandit.cli.console import (
    format_resource,
    print_changes,
    print_warnings,
    require_confirmation,
)
from adbandit.cli.options import (
    DEFAULT_DATA,
    AsJson,
    DataDir,
    PolicyFiles,
    RedisUrl,
    ServiceUrl,
    load_ads_file,
    load_policies,
)
from adbandit.formatting import format_count

if TYPE_CHECKING:
    from adbandit.catalog.apply import RemovedSetting


def apply_file(
    file: Annotated[Path, Argument(help="An ads file, in TOML or CSV.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the changes.")] = False,
    prune: Annotated[bool, Option("--prune", help="Pause ads that the file omits.")] = False,
    yes: Annotated[bool, Option("--yes", help="Remove settings without confirmation.")] = False,
    url: ServiceUrl = None,
    redis: RedisUrl = None,
    data: DataDir = DEFAULT_DATA,
    policy_file: PolicyFiles = None,
    as_json: AsJson = False,
) -> None:
    """Apply an ads file, and print the changes."""
    from adbandit.catalog.apply import ApplyRequest, ApplyResult, execute_apply_request
    from adbandit.catalog.patches import split_resource_name
    from adbandit.cli.target import Target

    def send_request(confirm_removals: bool) -> ApplyResult:
        request = ApplyRequest(
            tables={name: dict(table) for name, table in ads_file.items()},
            file_name=file.name,
            prune=prune,
            dry_run=dry_run,
            confirm_removals=confirm_removals,
        )
        return ApplyResult.model_validate(
            target.call(
                partial(execute_apply_request, request=request), "POST", "/apply", body=request
            )
        )

    load_policies(policy_file)
    ads_file, target = load_ads_file(file), Target(url, redis, data)
    print(f"Store: {target.describe()}", file=sys.stderr)
    result = send_request(confirm_removals=yes)
    if not (result.saved or dry_run):
        require_confirmation(_describe_removals(file, result.removed_settings))
        result = send_request(confirm_removals=True)
    changes, warnings = result.changes, result.warnings
    if as_json:
        rows = [dict([split_resource_name(name)], **change._asdict()) for name, change in changes]
        print(json.dumps({"dry_run": dry_run, "changes": rows, "warnings": warnings}))
        return
    print_changes(changes)
    count_text = format_count(len(changes), "change")
    print(f"{count_text} to make; nothing was applied." if dry_run else f"{count_text} applied.")
    print_warnings(warnings)


def _describe_removals(file: Path, removed_settings: list[RemovedSetting]) -> str:
    fields_by_resource = defaultdict(list)
    for name, ad_id, field in removed_settings:
        fields_by_resource[format_resource(name, ad_id)].append(field)
    heading = (
        f"applying {file} removes {format_count(len(removed_settings), 'setting')} "
        "that an earlier file set:"
    )
    lines = [f"{resource}: {', '.join(fields)}" for resource, fields in fields_by_resource.items()]
    return "\n  ".join([heading, *lines])
