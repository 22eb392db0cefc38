"""Packs the feature columns of a log into one `context` string per row, and parses it."""

from adbandit.offline.io.column_parser import Column
from adbandit.policies.vocabulary import Context

FEATURE_SEPARATOR = "\x1f"
VALUE_SEPARATOR = ","


class ContextFormat:
    """A context is `INDEX=cell` for each non-blank feature, with INDEX into `features`."""

    def __init__(self) -> None:
        self.features: list[str] = []

    def build_encoding_sql(self, columns: dict[str, Column]) -> str:
        """Add the keys of `columns` to `features`, and return the SQL for a row's context."""
        self.features += [feature for feature in columns if feature not in self.features]
        items = ", ".join(
            f"'{self.features.index(feature)}=' || "
            f"replace({column.text_sql}, '{FEATURE_SEPARATOR}', ' ')"
            for feature, column in columns.items()
        )
        return f"concat_ws('{FEATURE_SEPARATOR}', {items})"

    def parse_context(self, text: str) -> Context:
        items = (item.split("=", 1) for item in text.split(FEATURE_SEPARATOR) if item)
        return {self.features[int(index)]: _parse_values(cell) for index, cell in items}


def _parse_values(cell: str) -> tuple[str, ...]:
    """Parse `python,sql`, or a list as JSON and Parquet render it: `["python", "sql"]`."""
    is_list = cell.startswith("[") and cell.endswith("]")
    items = (cell[1:-1] if is_list else cell).lower().split(VALUE_SEPARATOR)
    return tuple(filter(None, (item.strip(" \"'") for item in items)))
