"""Flags that describe a log, shared by `replay` and `simulate --from-totals`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from adbandit.errors import InvalidInputError

Column = Annotated[str | None, Option(metavar="NAME", help="If the column is not found by name.")]
CostColumn = Annotated[str | None, Option(metavar="NAME", help="Negated rewards: -1 is a click.")]
Placement = Annotated[str | None, Option(metavar="ID", help="Read only this placement.")]
Clicks = Annotated[Path | None, Option(help="A table of clicks, if the log has none.")]
JoinOn = Annotated[str | None, Option(metavar="NAME", help="The key shared with --clicks.")]

IRREGULAR_FLAGS = {
    "context_columns": "--context-column",
    "day_first=True": "--day-first",
    "day_first=False": "--month-first",
}


def replace_parameters_with_flags(message: str) -> str:
    """Rewrite each parameter in backticks, such as `ad_column`, as its flag: --ad-column."""
    return re.sub(
        r"`([a-z_]+(?:=True|=False)?)`",
        lambda match: IRREGULAR_FLAGS.get(match[1], "--" + match[1].replace("_", "-")),
        message,
    )


@contextmanager
def name_flags_in_errors() -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(replace_parameters_with_flags(str(error))) from None
