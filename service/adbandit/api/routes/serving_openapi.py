"""Declares the serving paths in FastAPI, for OpenAPI only.

`FastPathRouter` dispatches these paths to `serving.py` first, so these functions have no body.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from fastapi.responses import RedirectResponse

from adbandit.api.openapi import CONTEXT_PARAMETERS
from adbandit.api.schemas.requests import BatchRequest, FeedbackRequest
from adbandit.api.schemas.responses import Choice, Choices, Error, FeedbackStatus
from adbandit.domain.requests import ChooseRequest, ConversionRequest

router = APIRouter(tags=["serving"])

_OPTIONAL_KEY: dict[str, Any] = {"security": [{}, {"HTTPBearer": []}]}
_SLOT_EXAMPLE = {"placement": "default"}


def _describe_body(example: dict[str, Any]) -> Any:
    return Body(openapi_examples={"example": {"value": example}})


@router.post("/choose", response_model=Choice, openapi_extra=_OPTIONAL_KEY)
def choose_ad(body: Annotated[ChooseRequest, _describe_body(_SLOT_EXAMPLE)]) -> None:
    """Select an ad and count its impression."""


@router.get(
    "/choose",
    response_model=Choice,
    openapi_extra=_OPTIONAL_KEY | {"parameters": CONTEXT_PARAMETERS},
)
def choose_ad_by_query(placement: str = "default") -> None:
    """Select an ad and count its impression. Lists are comma-separated."""


@router.post("/choose/batch", response_model=Choices, openapi_extra=_OPTIONAL_KEY)
def choose_batch(
    body: Annotated[BatchRequest, _describe_body({"slots": [_SLOT_EXAMPLE] * 2})],
) -> None:
    """Fill the slots of one page, with no ad twice in one placement."""


@router.post("/feedback", response_model=FeedbackStatus, openapi_extra=_OPTIONAL_KEY)
def record_feedback(
    body: Annotated[FeedbackRequest, _describe_body({"decision_id": "from /choose", "reward": 1})],
) -> None:
    """Record the reward of a decision. Idempotent."""


@router.get(
    "/click/{decision_id}",
    status_code=302,
    response_class=RedirectResponse,
    response_description="A redirect to the ad's `url`",
    responses={"default": {"model": Error, "content": {"text/html": {}}}},
)
def follow_click_link(decision_id: str) -> None:
    """Record a click, and redirect to the ad's `url`."""


@router.post("/click/{decision_id}", response_model=FeedbackStatus)
def record_click(decision_id: str) -> None:
    """Record a click without a redirect, for an ad that has no `url`."""


@router.get("/view/{decision_id}", response_model=FeedbackStatus)
@router.post("/view/{decision_id}", response_model=FeedbackStatus)
def record_view(decision_id: str) -> None:
    """Record that the ad was visible. Idempotent."""


@router.post("/conversion", response_model=FeedbackStatus)
def record_conversion(
    body: Annotated[ConversionRequest, _describe_body({"click_id": "from the URL", "value": 49.9})],
) -> None:
    """Record a conversion. Idempotent for each `click_id` and `order_id`."""


@router.get("/conversion", response_model=FeedbackStatus)
def record_conversion_by_query(query: Annotated[ConversionRequest, Query()]) -> None:
    """Record a conversion from a tracking pixel or a postback URL."""
