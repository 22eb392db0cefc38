"""Liveness and readiness probes."""

from fastapi import APIRouter

from adbandit.api.dependencies import StoreHealthDependency
from adbandit.api.schemas.responses import HealthStatus
from adbandit.errors import UnavailableError

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def check_liveness() -> HealthStatus:
    """The worker responds."""
    return HealthStatus(status="ok")


@router.get("/readyz")
async def check_readiness(store_health: StoreHealthDependency) -> HealthStatus:
    """Every Redis master responds, accepts writes and cannot evict keys."""
    if problem := await store_health.find_problem():
        raise UnavailableError(problem)
    return HealthStatus(status="ok")
