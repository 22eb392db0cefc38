"""Assigns a role, such as `ad` or `reward`, to the columns of a log."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from adbandit.errors import InvalidInputError
from adbandit.offline.io.column_parser import Column
from adbandit.offline.io.table_reader import TableReader
from adbandit.offline.io.text_file import normalize_column_name
from adbandit.offline.io.time_parser import contains_times

# Space-separated column names for each role, in order of precedence.
COLUMN_ALIASES = {
    "ad": "ad ad_id arm arm_id action action_id item_id item creative_id creative banner_id banner"
    " variant variant_id variation article_id ad_name creative_name chosen_arm chosen_ad"
    " _label_action",
    "reward": "reward click clicked is_click is_clicked clicks link_clicks clicks_(all)"
    " outbound_clicks unique_link_clicks ad_clicks total_clicks clk converted conversion"
    " conversions rewards successes outcome",
    "cost": "_label_cost cost",
    "value": "value click_value ad_value value_per_click",
    "probability": "probability propensity propensity_score pscore prob action_prob"
    " action_probability logging_probability _label_probability",
    "time": "time timestamp datetime ts event_time event_timestamp served_at created_at"
    " time_utc date day round t",
    "placement": "placement placement_id ad_unit zone zone_id test test_id experiment",
    "impressions": "impressions imps impr ad_impressions total_impressions shows displays trials"
    " views",
    "eligible": "eligible eligible_ads",
    "segment": "segment",
    "final": "final",
}
OUTCOME_ROLE_PREFIX = "outcome"  # a wide table has the roles outcome0, outcome1, …: one per ad
CONTEXT_PREFIX = "context."  # of a feature's role, and of its column in an export
MIN_BINARY_FRACTION = 0.75  # below 1, so that an invalid cell is reported and its column kept

type ColumnsByRole = dict[str, Column]


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """How to read a log. Messages quote these names in backticks; the CLI shows them as flags."""

    ad_column: str | None = None
    reward_column: str | None = None
    cost_column: str | None = None  # negated rewards, as in Vowpal Wabbit
    value_column: str | None = None
    probability_column: str | None = None
    time_column: str | None = None
    placement_column: str | None = None
    context_columns: Sequence[str] = ()
    placement: str | None = None
    clicks: Any = None  # a path or a data frame
    join_on: str | None = None
    uniform: bool = False
    estimate_probabilities: bool = False
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if (self.clicks is None) != (self.join_on is None):
            raise InvalidInputError("`clicks` and `join_on` must be passed together")
        if self.uniform and self.estimate_probabilities:
            raise InvalidInputError("pass `uniform` or `estimate_probabilities`, not both")
        if isinstance(self.context_columns, str):
            raise InvalidInputError("`context_columns` must be a list of column names")
        if self.reward_column and self.cost_column:
            raise InvalidInputError("pass `reward_column` or `cost_column`, not both")

    @property
    def explicit_titles(self) -> dict[str, str]:
        """The column titles that the caller specified, by role."""
        titles = {
            "ad": self.ad_column,
            "reward": self.reward_column,
            "cost": self.cost_column,
            "value": self.value_column,
            "probability": self.probability_column,
            "time": self.time_column,
            "placement": self.placement_column,
            "key": self.join_on,
        }
        titles |= {_get_context_role(title): title for title in self.context_columns}
        return {role: title for role, title in titles.items() if title}

    @property
    def known_names(self) -> list[str]:
        """Every column name that identifies a header row."""
        aliases = chain.from_iterable(map(str.split, COLUMN_ALIASES.values()))
        return [*aliases, *self.explicit_titles.values()]


def find_log_columns(table: TableReader, options: LogOptions, notes: list[str]) -> ColumnsByRole:
    """Return the column of each role that `table` has, and append ignored columns to `notes`."""
    roles = {*COLUMN_ALIASES, *options.explicit_titles}
    if options.clicks is not None:
        roles -= {"reward", "cost"}
    columns = find_columns(table, options, roles)
    columns |= {
        _get_context_role(column.title): column
        for column in table.columns
        if column.title.lower().startswith(CONTEXT_PREFIX)
    }
    if options.context_columns:
        _validate_context_columns(table, columns)
    _choose_reward_or_cost(table, options, columns)
    if "impressions" in columns and not _is_totals_table(table, columns):
        del columns["impressions"]
    if options.uniform or options.estimate_probabilities:
        columns.pop("probability", None)
    for role, is_plausible in ("time", contains_times), ("value", _contains_values):
        is_guessed = role in columns and role not in options.explicit_titles
        if is_guessed and not is_plausible(table, columns[role]):
            notes.append(f'Column "{columns.pop(role).title}" was ignored: it has no {role}s.')

    if outcomes := _find_outcome_columns(table, columns):
        if options.context_columns:
            raise InvalidInputError("`context_columns` needs a log with an ad column")
        retained = {role: columns[role] for role in ("time", "placement") if role in columns}
        return retained | {f"{OUTCOME_ROLE_PREFIX}{i}": column for i, column in enumerate(outcomes)}
    if "ad" not in columns:
        table.raise_column_error("no ad column", "name it with `ad_column`")
    if options.clicks is None and not columns.keys() & {"reward", "cost"}:
        remedy = "name it with `reward_column` or `cost_column`, or pass `clicks` and `join_on`"
        table.raise_column_error("no reward column", remedy)
    return columns


def find_columns(table: TableReader, options: LogOptions, roles: Collection[str]) -> ColumnsByRole:
    """Find `roles` by their explicit titles, and the remaining ones by their aliases."""
    columns = {
        role: table.find_column([title]) or table.raise_column_error(f'no column "{title}"')
        for role, title in options.explicit_titles.items()
        if role in roles
    }
    for role, aliases in COLUMN_ALIASES.items():
        is_unassigned = role in roles and role not in columns
        if is_unassigned and (column := table.find_column(aliases.split(), columns.values())):
            columns[role] = column
    return columns


def _get_context_role(title: str) -> str:
    return CONTEXT_PREFIX + title.lower().removeprefix(CONTEXT_PREFIX)


def _validate_context_columns(table: TableReader, columns: ColumnsByRole) -> None:
    """A feature that reveals the logged decision or its outcome would bias every estimate."""
    features = [column for role, column in columns.items() if role.startswith(CONTEXT_PREFIX)]
    for role in ("ad", "reward", "probability"):
        column = columns.get(role) or table.find_column(COLUMN_ALIASES[role].split())
        if column and column in features:
            raise InvalidInputError(
                f'"{column.title}" is the {role} column; it cannot be a feature'
            )


def _choose_reward_or_cost(table: TableReader, options: LogOptions, columns: ColumnsByRole) -> None:
    """Keep at most one of the two roles. In an ad report, "Cost" is spend and is not used."""
    if options.cost_column:
        columns.pop("reward", None)
    elif "reward" in columns:
        columns.pop("cost", None)
        if normalize_column_name(columns["reward"].title) == "labelcost":
            columns["cost"] = columns.pop("reward")
    elif "cost" in columns and max(table.sample_values(columns["cost"].number_sql), default=1) > 0:
        del columns["cost"]


def _contains_values(table: TableReader, column: Column) -> bool:
    """Whether most sampled cells are positive numbers, as the value of a click is."""
    numbers = table.sample_values(column.number_sql)
    return sum(number > 0 for number in numbers) > len(numbers) / 2


def _is_totals_table(table: TableReader, columns: ColumnsByRole) -> bool:
    """Whether a row aggregates many impressions, as opposed to recording one."""
    if "probability" in columns or "reward" not in columns:
        return False
    if columns["reward"].title.casefold() in ("click", "clicked"):
        return False
    return bool(table.sample_values(f"nullif({columns['impressions'].number_sql}, 1)"))


def _find_outcome_columns(table: TableReader, columns: ColumnsByRole) -> list[Column]:
    """Return the binary columns of a wide table, which has one per ad and no ad column."""
    if columns.keys() & {"ad", "reward", "cost", "probability", "key"}:
        return []
    unassigned = [column for column in table.columns if column not in columns.values()]
    outcomes = []
    for column in unassigned:
        numbers = table.sample_values(column.number_sql)
        if sum(number in (0, 1) for number in numbers) > MIN_BINARY_FRACTION * len(numbers):
            outcomes.append(column)
    is_wide = len(outcomes) > max(1, len(unassigned) - len(outcomes))
    return sorted(outcomes, key=lambda column: column.title) if is_wide else []
