"""The rule that matches an ad's `targeting` against a request's context.

Sets of ads are integer bitmasks here, so a request costs one dictionary lookup per targeted key.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from adbandit.domain.array_types import BoolArray
from adbandit.domain.context import ContextKey, ContextValue, build_values_schema, list_values
from adbandit.domain.eligibility.base import AdList, Rule, SlotBatch
from adbandit.domain.limits import MAX_CONTEXT_KEYS, MAX_TARGETING_VALUES
from adbandit.domain.validation import StrictModel

_MAX_CACHED_VALUES = 1024  # per key
_VALUES = TypeAdapter[ContextValue](Annotated[Any, build_values_schema(MAX_TARGETING_VALUES)])


def _normalize_condition(condition: Any) -> list[str] | dict[str, list[str]]:
    is_negated = isinstance(condition, dict) and condition.keys() == {"not"}
    try:
        values = list_values(_VALUES.validate_python(condition["not"] if is_negated else condition))
    except ValidationError as error:
        message = error.errors()[0]["msg"]
        raise ValueError(f'{message}, or {{"not": [...]}} (got {condition!r:.80})') from None
    if not values:
        raise ValueError("should list at least one value")
    return {"not": list(values)} if is_negated else list(values)


Condition = Annotated[
    Any, AfterValidator(_normalize_condition), Field(examples=[["US", "CA"], {"not": ["tablet"]}])
]


class TargetingSettings(StrictModel):
    targeting: Annotated[dict[ContextKey, Condition], Field(max_length=MAX_CONTEXT_KEYS)] | None = (
        Field(None, description="For each context key, the values to accept or to reject.")
    )


class KeyIndex(dict[ContextValue | None, int]):
    """Maps the value of one context key to the bitmask of the ads that it excludes."""

    def __init__(self) -> None:
        self._ads_requiring_match = 0
        self._accepting_columns = defaultdict[str, list[int]](list)
        self._rejecting_columns = defaultdict[str, list[int]](list)

    def add_condition(self, column: int, condition: list[str] | dict[str, list[str]]) -> None:
        if isinstance(condition, dict):
            values, columns_by_value = condition["not"], self._rejecting_columns
        else:
            values, columns_by_value = condition, self._accepting_columns
            self._ads_requiring_match |= 1 << column
        for value in values:
            columns_by_value[value].append(column)

    def __missing__(self, context_value: ContextValue | None) -> int:
        accepting = rejecting = 0
        for value in list_values(context_value):
            accepting |= _build_bitmask(self._accepting_columns.get(value, ()))
            rejecting |= _build_bitmask(self._rejecting_columns.get(value, ()))
        if len(self) >= _MAX_CACHED_VALUES:
            self.clear()
        excluded = self[context_value] = (self._ads_requiring_match & ~accepting) | rejecting
        return excluded


def _build_bitmask(columns: Iterable[int]) -> int:
    return sum([1 << column for column in columns])


class Targeting(Rule):
    """AND over keys, OR within a key. A missing key fails a list and passes a `not`."""

    reason = "targeting"
    settings_model = TargetingSettings
    uses_context = True

    def __init__(self, ads: AdList) -> None:
        self._ad_count = len(ads.settings)
        self._indexes = defaultdict[str, KeyIndex](KeyIndex)
        for column, ad in enumerate(ads.settings):
            for key, condition in (ad.targeting or {}).items():
                self._indexes[key].add_condition(column, condition)
        self.is_active = bool(self._indexes)

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        if not slots.contexts:
            return None
        row_bytes, indexes, rows = -(-self._ad_count // 8), self._indexes.items(), []
        for context in slots.contexts:
            excluded = 0
            for key, index in indexes:
                excluded |= index[context.get(key)]
            rows.append(excluded.to_bytes(row_bytes, "little"))
        packed = np.frombuffer(b"".join(rows), np.uint8).reshape(-1, row_bytes)
        return np.unpackbits(packed, axis=1, count=self._ad_count, bitorder="little").view(bool)
