"""FastAPI dependencies: the API key check, shared objects and the request body."""

import logging
from collections.abc import AsyncIterator
from typing import Annotated, Any

import orjson
from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer

from adbandit.api.auth import Authorizer, build_unauthorized_error
from adbandit.api.config import Config
from adbandit.api.messages import MAX_ADMIN_BODY_BYTES, read_body
from adbandit.api.observability.store_health import StoreHealthMonitor
from adbandit.domain.api_keys import Permissions, Role
from adbandit.errors import InvalidInputError
from adbandit.serving.engine import Engine

Json = dict[str, Any]

logger = logging.getLogger("adbandit")


def _depend_on_app_state(name: str) -> Any:
    async def get_value(request: Request) -> Any:
        return getattr(request.app.state, name)

    return Depends(get_value)


AuthorizerDependency = Annotated[Authorizer, _depend_on_app_state("authorizer")]
ConfigDependency = Annotated[Config, _depend_on_app_state("config")]
EngineDependency = Annotated[Engine, _depend_on_app_state("engine")]
StoreHealthDependency = Annotated[StoreHealthMonitor, _depend_on_app_state("store_health")]
# Only adds the security scheme to OpenAPI.
_BearerScheme = Annotated[
    object, Depends(HTTPBearer(auto_error=False, description="`adbandit key` prints it."))
]


def get_authorization_header(request: Request) -> bytes:
    return request.headers.get("authorization", "").encode("latin-1")


async def _require_key(
    request: Request, authorizer: AuthorizerDependency, _: _BearerScheme
) -> AsyncIterator[None]:
    """Require a read key for a GET, and otherwise an admin key. Log each successful change."""
    role: Role = "read" if request.method == "GET" else "admin"
    if not authorizer.has_role(get_authorization_header(request), role):
        raise build_unauthorized_error(role)
    yield
    if role == "admin":
        has_user_id = "user" in request.path_params
        path = request.scope["route"].path_format if has_user_id else request.scope["path"]
        logger.info("changed", extra={"log_fields": {"method": request.method, "path": path}})


async def _require_admin_key(
    request: Request, authorizer: AuthorizerDependency, _: _BearerScheme
) -> None:
    if not authorizer.can_manage(get_authorization_header(request)):
        raise build_unauthorized_error("admin")


async def _get_permissions(
    request: Request, authorizer: AuthorizerDependency, _: _BearerScheme
) -> Permissions:
    if permissions := authorizer.authenticate(get_authorization_header(request)):
        return permissions
    raise build_unauthorized_error("read")


PermissionsDependency = Annotated[Permissions, Depends(_get_permissions)]


async def _get_advertiser_scope(permissions: PermissionsDependency) -> str | None:
    if permissions.role == "serving":
        raise build_unauthorized_error("read")
    return permissions.advertiser


async def _read_json_object(request: Request) -> Json:
    """FastAPI's own parser has no size limit, and runs before the key is checked."""
    try:
        parsed = orjson.loads(await read_body(request, MAX_ADMIN_BODY_BYTES) or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidInputError("the body should be a JSON object")
    return parsed


KEY_REQUIRED = Depends(_require_key)
ADMIN_KEY_REQUIRED = Depends(_require_admin_key)
# Replaces KEY_REQUIRED on a GET that also accepts a report key. The value is the only advertiser
# that the response may show, or None for a key that may read everything.
AdvertiserScope = Annotated[str | None, Depends(_get_advertiser_scope)]
Patch = Annotated[Json, Depends(_read_json_object)]
Placement = Annotated[str, Path(examples=["default"])]
Ad = Annotated[str, Path(examples=["spring-sale"])]
