"""The ASGI apps that the service is compared with. `python baselines.py NAME` serves one.

Arguments after NAME are ignored, so that the harness can start it like `adbandit serve`.
"""

import asyncio
import gc
import os
import secrets
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, Field
from redis.asyncio import Redis
from starlette.types import ASGIApp, Receive, Scope, Send

from adbandit.api.server.runner import create_listening_socket, run_server


class ChooseBody(BaseModel):
    placement: str = "default"


class FeedbackBody(BaseModel):
    decision_id: str
    reward: float = Field(1, ge=0, le=1)


def create_one_script_app() -> ASGIApp:
    """The conventional design: FastAPI, with one Lua script call per request."""
    app = FastAPI()
    redis = Redis.from_url(os.environ["BASELINE_REDIS"], max_connections=1024)
    choose_script, feedback_script = (
        redis.register_script(Path(__file__).with_name(name).read_text())
        for name in ("choose.lua", "feedback.lua")
    )

    @app.post("/choose")
    async def choose_ad(body: ChooseBody) -> dict[str, Any]:
        name = body.placement
        decision_id = f"{name}.{secrets.token_urlsafe(12)}"
        ad_index = await choose_script([f"{name}:impressions", f"{name}:rewards", decision_id])
        return {"decision_id": decision_id, "placement": name, "ad_id": f"ad-{ad_index}"}

    @app.post("/feedback")
    async def record_feedback(body: FeedbackBody) -> dict[str, str]:
        name = body.decision_id.rpartition(".")[0]
        is_new = await feedback_script([f"{name}:rewards", body.decision_id], [body.reward])
        return {"status": "recorded" if is_new else "duplicate"}

    @app.put("/placements/{name}")
    async def create_placement(name: str, placement: dict[str, Any]) -> None:
        for counter in ("impressions", "rewards"):
            await redis.rpush(f"{name}:{counter}", *[0] * len(placement["ads"]))

    return app


def create_empty_fastapi_app() -> ASGIApp:
    app = FastAPI()

    @app.post("/choose")
    async def choose_ad(body: ChooseBody) -> dict[str, str]:
        return {}

    return app


def create_bare_asgi_app() -> ASGIApp:
    """The upper bound for any app that responds through ASGI on uvicorn."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await receive()
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": b"{}"})

    return app


def create_with_default_gc(create_app: Callable[[], ASGIApp]) -> ASGIApp:
    """Undo the garbage collector tuning that `run_server` applies after this returns."""
    asyncio.get_running_loop().call_soon(gc.unfreeze)
    asyncio.get_running_loop().call_soon(gc.set_threshold, *gc.get_threshold())
    return create_app()


APP_FACTORIES = {
    "one script": partial(create_with_default_gc, create_one_script_app),
    "one script, tuned": create_one_script_app,
    "empty FastAPI": partial(create_with_default_gc, create_empty_fastapi_app),
    "bare ASGI": partial(create_with_default_gc, create_bare_asgi_app),
}

if __name__ == "__main__":
    listener = create_listening_socket("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    on_ready = partial(print, "serving on", url, flush=True)
    # The service's runner and settings, but uvicorn's own protocol class.
    run_server(APP_FACTORIES[sys.argv[1]], listener, 1, on_ready, http="httptools")
