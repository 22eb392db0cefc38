"""SQL expressions that parse the cells of one column."""

from typing import NamedTuple

DASHES_PATTERN = "[-–—]+"  # ad platforms write dashes in a cell that has no value


class Column(NamedTuple):
    identifier: str  # generated, so that the user's `title` never enters a query
    title: str
    sql_type: str

    @property
    def text_sql(self) -> str:
        """The trimmed text, or NULL for a blank cell."""
        text = f"{self.identifier}::VARCHAR"
        # Testing first is faster than trimming every cell. chr(160) is the no-break space.
        needs_trimming = f"{text} < '!' OR suffix({text}, ' ') OR contains({text}, chr(160))"
        trimmed = f"nullif(trim(replace({text}, chr(160), ' ')), '')"
        return f"CASE WHEN {needs_trimming} THEN {trimmed} ELSE {text} END"

    @property
    def number_sql(self) -> str:
        """A number, boolean or percentage as DOUBLE; NULL if blank and NaN if invalid."""
        text = f"replace(replace(trim({self.identifier}::VARCHAR), ',', '.'), chr(160), '')"
        return f"""coalesce(
            try_cast({self.identifier} AS DOUBLE),
            CASE WHEN {text} != '' THEN coalesce(
                try_cast({text} AS DOUBLE),
                try_cast({text} AS BOOLEAN)::DOUBLE,
                try_cast(rtrim({text}, '%') AS DOUBLE) / 100,
                'NaN'::DOUBLE
            ) END)"""

    @property
    def count_sql(self) -> str:
        """Like `number_sql`, but 1,234 and 1.234 are both 1234, and a blank or dashes are 0."""
        if self.sql_type != "VARCHAR":
            return f"coalesce({self.number_sql}, 0)"
        text = self.text_sql
        return rf"""CASE
            WHEN regexp_full_match({text}, '[1-9]\d?\d?([,.''’\pZ]\d\d\d)+')
                THEN regexp_replace({text}, '\D', '', 'g')::DOUBLE
            WHEN regexp_full_match({text}, '{DASHES_PATTERN}') THEN 0
            ELSE coalesce({self.number_sql}, 0) END"""
