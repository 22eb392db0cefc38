"""The dashboard: a static page whose script calls the API with the key that the user enters.

No cookie is set, so a cross-site request carries no credentials.
"""

from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from adbandit.analytics.time_series import TimeSeries, read_time_series
from adbandit.api.auth import build_unauthorized_error
from adbandit.api.dependencies import (
    KEY_REQUIRED,
    AuthorizerDependency,
    EngineDependency,
    get_authorization_header,
)
from adbandit.domain.settings import DEFAULT_POLICY
from adbandit.domain.validation import Id
from adbandit.policies.registry import get_policy_classes
from adbandit.storage.rollups import Period

_PAGE = (files("adbandit.api") / "static/dashboard.html").read_bytes()
PAGE_HEADERS = {
    # Ad images may come from any host; the page loads them only on the user's request.
    "content-security-policy": "default-src 'self'; img-src data: http: https:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}


class RevalidatedStaticFiles(StaticFiles):
    """Disables heuristic caching, which would mix old and new modules after an upgrade."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


class PolicyDescription(BaseModel):
    description: str
    parameters: dict[str, Any]  # JSON Schema by parameter name


class Session(BaseModel):
    can_manage: bool
    default_policy: str
    policies: dict[str, PolicyDescription]


router = APIRouter(prefix="/dashboard", include_in_schema=False)
# The second directory is chartkick's Django static directory, which provides Chart.js.
STATIC_FILES = RevalidatedStaticFiles(
    packages=[("adbandit.api", "static/dashboard"), ("chartkick", "django/static/chartkick")]
)


@router.get("")
async def get_page(request: Request, authorizer: AuthorizerDependency) -> Response:
    """Without a key the status is 401; a browser gets the sign-in page as its body."""
    if authorizer.can_read(get_authorization_header(request)):
        return HTMLResponse(_PAGE, 200, PAGE_HEADERS)
    if "text/html" not in request.headers.get("accept", ""):
        raise build_unauthorized_error("read")
    return HTMLResponse(_PAGE, 401, PAGE_HEADERS | {"www-authenticate": "Bearer"})


@router.get("/")
async def redirect_to_page() -> Response:
    """The page's relative URLs resolve correctly only without the trailing slash."""
    return RedirectResponse("../dashboard")


@router.get("/session", dependencies=[KEY_REQUIRED])
async def get_session(request: Request, authorizer: AuthorizerDependency) -> Session:
    policies = {
        name: PolicyDescription(
            description=getattr(policy_class, "description", ""),
            parameters=policy_class.model_json_schema()["properties"],
        )
        for name, policy_class in get_policy_classes().items()
    }
    can_manage = authorizer.can_manage(get_authorization_header(request))
    return Session(can_manage=can_manage, default_policy=DEFAULT_POLICY, policies=policies)


@router.get("/history", dependencies=[KEY_REQUIRED])
async def get_time_series(
    engine: EngineDependency,
    placement: Id,
    by: Period,
    max_ads: Annotated[int, Query(ge=1, le=20)] = 20,
) -> TimeSeries:
    return await read_time_series(engine.client, placement, by, max_ads)
