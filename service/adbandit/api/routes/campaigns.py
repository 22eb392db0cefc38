"""The admin API: campaigns."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic import BaseModel

from adbandit.api import openapi
from adbandit.api.auth import select_advertiser
from adbandit.api.dependencies import KEY_REQUIRED, AdvertiserScope, EngineDependency, Patch
from adbandit.api.routes.admin import OperationStatus, PreconditionDependency, attach_etag
from adbandit.catalog.campaigns.loading import read_campaign
from adbandit.catalog.resources import CampaignResource
from adbandit.errors import NotFoundError

# Each route names its own key check, which tests/integration/api/test_roles.py verifies.
router = APIRouter(prefix="/campaigns", tags=["campaigns"])

Campaign = Annotated[str, Path(examples=["acme-spring"])]


async def _require_campaign_access(
    engine: EngineDependency, scope: AdvertiserScope, campaign: Campaign
) -> None:
    """For a report key, another advertiser's campaign is indistinguishable from a missing one."""
    if scope:
        record = await read_campaign(engine.client, campaign)
        if record is None or record.settings.advertiser != scope:
            raise NotFoundError.campaign(campaign)


CAMPAIGN_READER_REQUIRED = Depends(_require_campaign_access)


class CampaignList(BaseModel):
    campaigns: list[CampaignResource]


@router.get("", response_model_exclude_none=True)
async def list_campaigns(
    engine: EngineDependency, scope: AdvertiserScope, advertiser: str | None = None
) -> CampaignList:
    advertiser = select_advertiser(scope, advertiser)
    return CampaignList(campaigns=await engine.catalog.campaigns.list_campaigns(advertiser))


@router.get(
    "/{campaign}", dependencies=[CAMPAIGN_READER_REQUIRED], response_model_exclude_none=True
)
async def get_campaign(
    engine: EngineDependency, response: Response, campaign: Campaign
) -> CampaignResource:
    """The ETag covers the campaign's settings and its ads."""
    return attach_etag(response, await engine.catalog.campaigns.get_campaign(campaign))


@router.put(
    "/{campaign}",
    dependencies=[KEY_REQUIRED],
    response_model_exclude_none=True,
    openapi_extra=openapi.CAMPAIGN_BODY,
)
@router.patch(
    "/{campaign}",
    dependencies=[KEY_REQUIRED],
    response_model_exclude_none=True,
    openapi_extra=openapi.CAMPAIGN_BODY,
)
async def set_campaign(
    engine: EngineDependency,
    request: Request,
    response: Response,
    campaign: Campaign,
    patch: Patch,
    precondition: PreconditionDependency,
) -> CampaignResource:
    """PUT creates or updates; PATCH only updates. Null clears a field or removes an ad."""
    create = request.method == "PUT"
    resource = await engine.catalog.campaigns.set_campaign(campaign, patch, create, precondition)
    return attach_etag(response, resource)


@router.delete("/{campaign}", dependencies=[KEY_REQUIRED])
async def delete_campaign(
    engine: EngineDependency, campaign: Campaign, precondition: PreconditionDependency
) -> OperationStatus:
    """Remove the campaign's ads from its placements. Its reports and invoices remain."""
    await engine.catalog.campaigns.delete_campaign(campaign, precondition)
    return OperationStatus(status="deleted")
