"""API keys and the signing secret."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, Request

from adbandit.api import openapi, origins
from adbandit.api.dependencies import (
    KEY_REQUIRED,
    ConfigDependency,
    EngineDependency,
    Patch,
    PermissionsDependency,
)
from adbandit.domain.api_keys import (
    CreatedKey,
    KeyInfo,
    KeyList,
    KeyRequest,
    Permissions,
    SecretRotation,
)
from adbandit.domain.validation import validate_fields
from adbandit.storage import api_keys, credentials

router = APIRouter(prefix="/keys", tags=["keys"])


async def _reload_credentials(engine: EngineDependency) -> AsyncIterator[None]:
    """Apply a change to this worker before it responds. The other workers poll for it."""
    yield
    engine.set_credentials((await credentials.get_or_create_credentials(engine.client))[0])


_CHANGES_CREDENTIALS = [KEY_REQUIRED, Depends(_reload_credentials, scope="function")]


@router.get("", dependencies=[KEY_REQUIRED])
async def list_keys(engine: EngineDependency) -> KeyList:
    """The stored keys, without their secret values. Keys from the environment are not listed."""
    return await api_keys.list_keys(engine.client)


@router.get("/current")
async def get_current_key(permissions: PermissionsDependency) -> Permissions:
    """The permissions of the key that this request carries."""
    return permissions


@router.post(
    "",
    dependencies=_CHANGES_CREDENTIALS,
    openapi_extra=openapi.describe_body(KeyRequest, {"role": "read"}),
)
async def create_key(
    engine: EngineDependency, config: ConfigDependency, request: Request, body: Patch
) -> CreatedKey:
    key_request = validate_fields(KeyRequest, body)
    base_url = config.public_url or origins.get_base_url(dict(request.headers.raw))
    return await api_keys.create_key(engine.client, key_request, base_url.rstrip("/"))


@router.delete("/{key_id}", dependencies=_CHANGES_CREDENTIALS)
async def revoke_key(engine: EngineDependency, key_id: str) -> KeyInfo:
    return await api_keys.revoke_key(engine.client, key_id)


@router.post("/rotate-signing-secret", dependencies=_CHANGES_CREDENTIALS)
async def rotate_signing_secret(engine: EngineDependency) -> SecretRotation:
    """Sign future decision ids with a new secret. Ids that were already issued stay valid."""
    return await credentials.rotate_signing_secret(engine.client)
