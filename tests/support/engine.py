"""An in-process `Engine` on a real Redis."""

import asyncio
from contextlib import asynccontextmanager

from adbandit.domain.requests import ChooseRequest
from adbandit.serving.engine import Engine
from adbandit.storage.credentials import get_or_create_credentials
from adbandit.storage.redis.client import RedisClient
from tests.support.paths import read_code_blocks

ADS = {ad_id: {"url": f"https://shop.example/{ad_id}"} for ad_id in "abc"}


def build_acl_user(password):
    """Return the documented ACL SETUSER command as a list of arguments."""
    [command] = read_code_blocks("docs/how-to/deploy.md", "text")
    return command.replace("PASSWORD", password).split()


@asynccontextmanager
async def open_engine(url):
    async with RedisClient(url) as client:
        credentials, _ = await get_or_create_credentials(client)
        yield Engine(client, credentials)


async def create_placement(engine, name="p", **settings):
    await engine.catalog.set_placement(name, {"policy": "uniform", "ads": ADS} | settings, True)


async def choose_ads(engine, name="p", times=1, **fields):
    """Send `times` concurrent requests, and return their decision ids."""
    request = ChooseRequest(placement=name, **fields)
    responses = await asyncio.gather(*(engine.choose_ads([request]) for _ in range(times)))
    return [decision.id.decode() for [decision] in responses]
