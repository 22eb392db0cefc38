"""Applies a parsed ads file."""

from fastapi import APIRouter

from adbandit.api import openapi
from adbandit.api.dependencies import KEY_REQUIRED, EngineDependency, Patch
from adbandit.catalog.apply import ApplyRequest, ApplyResult, execute_apply_request
from adbandit.domain.validation import validate_fields

router = APIRouter(tags=["admin"], dependencies=[KEY_REQUIRED])

_EXAMPLE = {"tables": {"default": {"ads": {"spring-sale": {"title": "Sale"}}}}, "dry_run": True}


@router.post("/apply", openapi_extra=openapi.describe_body(ApplyRequest, _EXAMPLE))
async def apply_tables(engine: EngineDependency, body: Patch) -> ApplyResult:
    """The operation behind `adbandit apply`. If any table is invalid, nothing is saved."""
    return await execute_apply_request(engine.client, validate_fields(ApplyRequest, body))
