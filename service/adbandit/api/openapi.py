"""OpenAPI fragments for the inputs that a route parses itself instead of through FastAPI."""

from typing import Any

from pydantic import BaseModel

from adbandit.api.schemas.requests import CampaignWithAds, PlacementWithAds
from adbandit.domain.requests import RequestContext
from adbandit.domain.settings import AdSettings


def describe_body(model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)  # the response models add the same definitions to the components
    content = {"schema": schema, "examples": {"example": {"value": example}}}
    return {"requestBody": {"content": {"application/json": content}}}


def _describe_parameter(name: str, schema: dict[str, Any], description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "schema": schema, "description": description}


_AD_EXAMPLE = {"url": "https://shop.example/spring", "title": "Spring sale"}
AD_BODY = describe_body(AdSettings, _AD_EXAMPLE)
PLACEMENT_BODY = describe_body(
    PlacementWithAds, {"policy": "auto", "ads": {"spring-sale": _AD_EXAMPLE}}
)
CAMPAIGN_BODY = describe_body(
    CampaignWithAds, {"placements": ["default"], "cpm": 5, "ads": {"banner": _AD_EXAMPLE}}
)
CONTEXT_PARAMETERS = [
    _describe_parameter(name, field["anyOf"][0], field["description"])  # anyOf[1] is null
    for name, field in RequestContext.model_json_schema()["properties"].items()
    if name != "context"
] + [
    _describe_parameter(f"context.{key}", {"type": "string"}, "Any `context.KEY` is accepted.")
    for key in ("country", "device")
]
