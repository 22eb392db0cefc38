"""Erasure of a user's data."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from adbandit.api.dependencies import KEY_REQUIRED, EngineDependency
from adbandit.catalog.user_erasure import erase_user

router = APIRouter(tags=["admin"], dependencies=[KEY_REQUIRED])


class ErasureResult(BaseModel):
    status: Literal["deleted"]
    erased_records: int


@router.delete("/users/{user:path}")
async def delete_user(engine: EngineDependency, user: str) -> ErasureResult:
    """Erase everything that is stored under the hashes of `user`. Idempotent."""
    erased_count = await erase_user(engine.client, engine.signer, user)
    return ErasureResult(status="deleted", erased_records=erased_count)
