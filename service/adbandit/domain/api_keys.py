"""API keys: their roles, and the models that create and describe them."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from adbandit.domain.validation import StrictModel, TimeText

type Role = Literal["admin", "read", "serving", "report"]

STORED_KEY_PREFIX = "abk_"


class KeyRequest(StrictModel):
    role: Role
    advertiser: Annotated[str, Field(min_length=1, max_length=200)] | None = Field(
        None, description="The only advertiser that a `report` key may see."
    )
    expires_at: TimeText | None = Field(
        None, description="A time, in UTC by default. A date means the end of that day."
    )

    @model_validator(mode="after")
    def _check_advertiser(self) -> Self:
        if (self.role == "report") != (self.advertiser is not None):
            raise ValueError("the role report needs an advertiser, and no other role takes one")
        return self


class Permissions(BaseModel):
    role: Role
    advertiser: str | None = None
    expires_at: datetime | None = None


class KeyInfo(Permissions):
    id: str
    created_at: datetime


class KeyList(BaseModel):
    keys: list[KeyInfo]


class CreatedKey(KeyInfo):
    key: str = Field(description="Returned only once. The store keeps its hash.")
    link: str | None = Field(description="For a `report` key, the URL of the advertiser's page.")


class SecretRotation(BaseModel):
    active_from: datetime
