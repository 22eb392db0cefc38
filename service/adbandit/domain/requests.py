"""The fields of a request for an ad, and of a conversion."""

from typing import Annotated

from pydantic import Field

from adbandit.domain.context import ContextField
from adbandit.domain.validation import Id, StrictModel

AdIds = tuple[str, ...]


class RequestContext(StrictModel):
    user: Annotated[str, Field(max_length=512)] | None = Field(
        None, description="Any stable id of the visitor, for frequency caps. Stored only as a hash."
    )
    segment: Annotated[str, Field(max_length=256)] | None = Field(
        None, description="One of the placement's segments. Any other value counts as none."
    )
    context: ContextField | None = Field(
        None, description="Attributes of the visitor and page, for targeting and learning."
    )
    include: AdIds | None = Field(None, description="Choose only among these ads.")
    exclude: AdIds | None = Field(None, description="Choose none of these ads.")
    user_agent: Annotated[str, Field(max_length=4096)] | None = Field(
        None, description="The visitor's user agent, for bot filtering of server-side calls."
    )


class ChooseRequest(RequestContext):
    placement: Id = "default"


class ConversionRequest(StrictModel):
    click_id: str = Field(description="The value of the `{click_id}` macro in the ad's `url`.")
    value: Annotated[float, Field(ge=0, le=1e9)] = 0.0
    order_id: Annotated[str, Field(max_length=256)] = Field(
        "", description="Distinguishes several conversions after one click. Stored only as a hash."
    )
