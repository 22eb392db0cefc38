"""Creates, reads, updates and deletes campaigns, and copies their ads to their placements.

That copy, the fan-out, spans hash slots and so is not atomic. It is idempotent, and is listed in
Redis until it completes, so that any worker can repair an interrupted one.
"""

import math
import time
from collections.abc import AsyncIterator, Callable, Container, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol

from adbandit.catalog.campaigns.editor import CampaignEditor, build_placement_ads
from adbandit.catalog.campaigns.loading import read_campaign, read_campaigns, read_live_campaign
from adbandit.catalog.editor import PlacementEditor
from adbandit.catalog.patches import Patch, describe_resource, remove_identifiers, retry_edit
from adbandit.catalog.resources import UNCONDITIONAL, CampaignResource, Precondition
from adbandit.concurrency import gather_in_batches
from adbandit.domain.campaigns import MAX_CAMPAIGNS, CampaignRecord
from adbandit.domain.validation import validate_id
from adbandit.errors import FieldError, InvalidInputError, NotFoundError
from adbandit.storage import campaigns
from adbandit.storage.redis.client import RedisClient

FAN_OUT_TIMEOUT_S = 10.0  # after this, an unfinished fan-out counts as interrupted


class PlacementCatalog(Protocol):
    """The part of `CatalogService` that a fan-out uses."""

    async def load_editor(self, name: str, ad_ids: Iterable[str]) -> PlacementEditor: ...

    async def edit_placement(
        self, name: str, ad_ids: Iterable[str], apply_changes: Callable[[PlacementEditor], None]
    ) -> PlacementEditor: ...


class CampaignService:
    def __init__(self, client: RedisClient, catalog: PlacementCatalog) -> None:
        self._client = client
        self._catalog = catalog

    async def list_campaigns(self, advertiser: str | None = None) -> list[CampaignResource]:
        records = await read_campaigns(self._client, advertiser)
        return list(map(CampaignResource.from_record, records))

    async def get_campaign(self, campaign_id: str) -> CampaignResource:
        return CampaignResource.from_record(await read_live_campaign(self._client, campaign_id))

    async def set_campaign(
        self,
        campaign_id: str,
        patch: Patch,
        create: bool,
        precondition: Precondition = UNCONDITIONAL,
    ) -> CampaignResource:
        def apply_changes(editor: CampaignEditor) -> None:
            _check_precondition(editor, precondition)
            editor.apply_patch(remove_identifiers(patch, campaign=campaign_id))

        record = await self.edit_campaign(campaign_id, apply_changes, create=create)
        return CampaignResource.from_record(record)

    async def delete_campaign(
        self, campaign_id: str, precondition: Precondition = UNCONDITIONAL
    ) -> None:
        def apply_changes(editor: CampaignEditor) -> None:
            _check_precondition(editor, precondition)
            editor.record.deleted = True

        await self.edit_campaign(campaign_id, apply_changes)

    async def load_editor(
        self, campaign_id: str, *, create: bool = False, from_file: bool = False
    ) -> CampaignEditor:
        stored = await campaigns.read_raw_record(self._client, validate_id(campaign_id, "campaign"))
        editor = CampaignEditor(campaign_id, stored, from_file=from_file)
        if editor.is_new and not create:
            raise NotFoundError.campaign(campaign_id)
        if not stored and await campaigns.count_campaigns(self._client) >= MAX_CAMPAIGNS:
            raise InvalidInputError(f"a store holds up to {MAX_CAMPAIGNS:,} campaigns")
        return editor

    async def edit_campaign(
        self,
        campaign_id: str,
        apply_changes: Callable[[CampaignEditor], None],
        *,
        create: bool = False,
        from_file: bool = False,
    ) -> CampaignRecord:
        """Load, change, save and fan out. After a concurrent edit, `apply_changes` runs again."""

        async def try_edit() -> CampaignRecord | None:
            editor = await self.load_editor(campaign_id, create=create, from_file=from_file)
            apply_changes(editor)
            record = editor.build_edit()
            if record is None:  # the caller may be retrying an edit whose fan-out failed
                unfinished = await campaigns.list_fan_outs(self._client, math.inf)
                if not from_file or campaign_id in unfinished.values():
                    await self._fan_out(campaign_id)
                return editor.record
            if not from_file:  # the preview of the file has checked them
                await self.check_placements(record, editor.previous_placements)
            async with campaigns.track_fan_outs(self._client, [campaign_id]):
                if await campaigns.save_record(
                    self._client, campaign_id, editor.stored_json, record.model_dump_json()
                ):
                    await self._fan_out(campaign_id)
                    return record
            return None

        return await retry_edit(f'campaign "{campaign_id}"', try_edit)

    async def check_placements(
        self,
        record: CampaignRecord,
        optional: Container[str],
        unsaved: Iterable[PlacementEditor] = (),
    ) -> None:
        """Raise if a placement would reject the ads, or is missing and not in `optional`.

        The editors in `unsaved` stand for their placements, and accumulate the ads.
        """
        editors = {editor.name: editor for editor in unsaved}

        async def check_placement(name: str) -> list[FieldError]:
            try:
                editor = editors.get(name) or await self._catalog.load_editor(
                    name, record.all_ad_ids
                )
                _copy_ads(record, editor)
                editor.build_edit()
            except (NotFoundError, InvalidInputError) as error:
                if isinstance(error, InvalidInputError) or name not in optional:
                    return [FieldError("placements", str(error))]
            return []

        results = await gather_in_batches(check_placement, record.settings.placements)
        if field_errors := [error for errors in results for error in errors]:
            raise InvalidInputError.from_field_errors(field_errors, f'campaign "{record.id}"')

    @asynccontextmanager
    async def restore_ads(self, placement: str) -> AsyncIterator[None]:
        """Enclose the creation of a placement, and then fan out the campaigns that list it."""
        records = await read_campaigns(self._client)
        campaign_ids = [record.id for record in records if placement in record.fields["placements"]]
        async with campaigns.track_fan_outs(self._client, campaign_ids):
            yield
            for campaign_id in campaign_ids:
                await self._fan_out(campaign_id)

    async def repair_fan_outs(self, timeout_s: float = FAN_OUT_TIMEOUT_S) -> None:
        """Complete the fan-outs that started more than `timeout_s` ago."""
        unfinished = await campaigns.list_fan_outs(self._client, time.time() - timeout_s)
        for entry, campaign_id in unfinished.items():
            try:
                await self._fan_out(campaign_id)
            except InvalidInputError:  # only another edit can resolve it, so it is not retried
                await campaigns.remove_fan_outs(self._client, [entry])
                raise
            await campaigns.remove_fan_outs(self._client, [entry])

    async def _fan_out(self, campaign_id: str) -> None:
        """Repeat until the record is unchanged, since a stale copy may have replaced a new one."""
        copied_revision = None
        while record := await read_campaign(self._client, campaign_id):
            if record.revision == copied_revision:
                break
            await gather_in_batches(partial(self._save_ads, record), record.all_placements)
            copied_revision = record.revision

    async def _save_ads(self, record: CampaignRecord, placement: str) -> None:
        with suppress(NotFoundError):  # `restore_ads` runs if the placement is created again
            copy_ads = partial(_copy_ads, record)
            await self._catalog.edit_placement(placement, record.all_ad_ids, copy_ads)


def _copy_ads(record: CampaignRecord, editor: PlacementEditor) -> None:
    editor.set_campaign_ads(record.terms, build_placement_ads(record, editor.name))


def _check_precondition(editor: CampaignEditor, precondition: Precondition) -> None:
    resource = None if editor.is_new else CampaignResource.from_record(editor.record)
    precondition.check(describe_resource(editor.name), resource)
