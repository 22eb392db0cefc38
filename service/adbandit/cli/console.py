"""Terminal interaction that several commands share."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer

from adbandit.errors import InvalidInputError

if TYPE_CHECKING:
    from adbandit.catalog.patches import Change


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def require_confirmation(consequence: str) -> None:
    """Return if the user confirms at a terminal, and raise `InvalidInputError` otherwise."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise InvalidInputError(f"{consequence}\nNothing was changed; pass --yes to confirm.")
    if not typer.confirm(f"{consequence}\nContinue?", err=True):
        raise InvalidInputError("nothing was changed")


def format_resource(name: str, ad_id: str | None) -> str:
    from adbandit.catalog.patches import split_resource_name

    kind, identifier = split_resource_name(name)
    separator = "." if kind == "campaign" else "/"
    return f"ad {identifier}{separator}{ad_id}" if ad_id else f"{kind} {identifier}"


def print_changes(changes: Iterable[tuple[str, Change]]) -> None:
    for name, (ad_id, created, fields) in changes:
        print(f"{'+' if created else '~'} {format_resource(name, ad_id)}")
        if not created:
            for field, (old_value, new_value) in fields.items():
                print(f"    {field}: {_format_value(old_value)} -> {_format_value(new_value)}")


def _format_value(value: object) -> str:
    return "(default)" if value is None else f"{json.dumps(value, ensure_ascii=False):.200}"
