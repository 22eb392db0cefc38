"""The rows that Redis stores as JSON arrays of numbers. Lua's constants are generated from here."""

import math
from enum import IntEnum

import orjson

HOURLY_RETENTION_S = 35 * 86_400  # exceeds any reward window, so a late click finds its hour
LOG_ENTRY_OVERHEAD_BYTES = 28  # Redis's approximate cost for one stream entry


class CounterColumn(IntEnum):
    """The counters of one ad in one segment."""

    AD = 0
    SEGMENT = 1
    IMPRESSIONS = 2
    VIEWS = 3
    CLICKS = 4
    REWARD = 5
    MEAN = 6  # REWARD / IMPRESSIONS, for programs that read Redis directly
    LOG_DELAY = 7
    EXPLORED = 8
    EXPLORED_REWARD = 9
    # Impressions that count against caps. A reset does not clear these.
    SERVED = 10
    SERVED_THAT_DAY = 11
    SERVED_AT = 12


class RollupColumn(IntEnum):
    """The totals of one billing number in one hour or day. Days have no segment or epoch.

    The first six columns match `CounterColumn`, so the commit updates all three rows alike.
    """

    AD = 0
    SEGMENT = 1
    IMPRESSIONS = 2
    VIEWS = 3
    CLICKS = 4
    REWARD = 5
    EARNED = 6
    EPOCH = 7


class EventType(IntEnum):
    VIEW = 1
    REWARD = 2
    CONVERSION = 3  # in the log, its reward field holds the conversion's value


EXPLORATION_COLUMNS = [CounterColumn.EXPLORED, CounterColumn.EXPLORED_REWARD]
RESETTABLE_COLUMNS = [
    column for column in CounterColumn if CounterColumn.IMPRESSIONS <= column < CounterColumn.SERVED
]
_FLOAT_COLUMN_NAMES = {"REWARD", "MEAN", "LOG_DELAY", "EXPLORED_REWARD", "EARNED"}


def build_counter_field(ad_number: int, segment: int) -> str:
    return f"{ad_number}:{segment}"


def list_holdout_prefixes(holdout: int, is_held_out: bool, segment: int) -> list[str]:
    """Return the prefixes in the `sums` hash of one holdout arm: overall, then in the segment."""
    arm = f"{holdout}:{'uniform' if is_held_out else 'policy'}:"
    return [build_holdout_namespace(each) + arm for each in ((0, segment) if segment else (0,))]


def build_holdout_namespace(segment: int) -> str:
    """Segment 0 stands for the whole placement here."""
    return f"holdout-{segment}:" if segment else "holdout:"


def build_value_field(value: float) -> str:
    """Return the suffix of a holdout's sum of value × reward, which names a bound on `value`.

    The lift's interval needs such a bound. Rounding it up keeps the number of fields small.
    """
    return f"value:{2 ** (math.ceil(4 * math.log2(value)) / 4)!r}"


def parse_rows(comma_separated_rows: bytes) -> list[list[float]]:
    rows: list[list[float]] = orjson.loads(b"[%b]" % comma_separated_rows)
    return rows


def parse_sums(pairs: list[bytes]) -> dict[str, float]:
    return {name.decode(): float(n) for name, n in zip(pairs[::2], pairs[1::2], strict=True)}


def generate_lua_constants() -> str:
    """Return Lua locals such as COUNTER_CLICKS (1-based) and COUNTER_FORMAT."""
    constants: dict[str, object] = {f"EVENT_{event.name}": event.value for event in EventType}
    constants["HOURLY_RETENTION_S"] = HOURLY_RETENTION_S
    constants["LOG_ENTRY_OVERHEAD_BYTES"] = LOG_ENTRY_OVERHEAD_BYTES
    for prefix, columns in ("COUNTER", list(CounterColumn)), ("ROLLUP", list(RollupColumn)):
        constants |= {f"{prefix}_{column.name}": column + 1 for column in columns}
        # Rows are written with string.format, because cjson rounds to 14 digits.
        formats = ("%.17g" if column.name in _FLOAT_COLUMN_NAMES else "%d" for column in columns)
        constants[f"{prefix}_FORMAT"] = f"[{','.join(formats)}]"
    return "".join(f"local {name} = {value!r}\n" for name, value in constants.items())
