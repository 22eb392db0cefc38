"""The Markdown tables that the benchmarks and studies print."""

type Row = dict[str, object]


def format_markdown_table(rows: list[Row]) -> str:
    """Use the keys of all rows as columns. Columns that contain a number are right-aligned."""
    columns = list({column: None for row in rows for column in row})
    alignments = [
        "--:" if any(isinstance(row.get(column), int | float) for row in rows) else "---"
        for column in columns
    ]
    body = ([_format_cell(row.get(column, "")) for column in columns] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, alignments, *body])


def _format_cell(value: object) -> str:
    match value:
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.2f}"
    return str(value)
