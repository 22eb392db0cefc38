"""Rules for ads that the page does not accept."""

from collections.abc import Iterable

from adbandit.domain.array_types import BoolArray
from adbandit.domain.eligibility.base import AdList, Rule, SlotBatch, build_mask


class PageRule(Rule):
    is_page_rule = True

    def __init__(self, ads: AdList) -> None:
        super().__init__(ads)
        self._column_by_id = ads.column_by_id

    def _build_mask_from_ids(self, ids_by_slot: Iterable[Iterable[str] | None]) -> BoolArray:
        """Unknown ad ids are ignored."""
        known = self._column_by_id
        columns = [[known[ad_id] for ad_id in ids or () if ad_id in known] for ids in ids_by_slot]
        return build_mask(columns, len(known))


class NotIncluded(PageRule):
    reason = "not_included"

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        id_lists = [request.include for request in slots.requests]
        if id_lists.count(None) == len(id_lists):
            return None
        excluded = ~self._build_mask_from_ids(id_lists)
        excluded[[ids is None for ids in id_lists]] = False
        return excluded


class Excluded(PageRule):
    reason = "excluded"

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        id_lists = [request.exclude for request in slots.requests]
        return self._build_mask_from_ids(id_lists) if any(id_lists) else None


class AlreadyOnPage(PageRule):
    reason = "already_on_page"

    def find_excluded(self, slots: SlotBatch) -> BoolArray | None:
        if slots.page_columns is None:
            return None
        return build_mask(slots.page_columns, len(self._column_by_id))
