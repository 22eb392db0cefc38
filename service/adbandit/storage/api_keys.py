"""Creates, lists and revokes API keys.

Their hashes are one field of the store's metadata, which every worker polls once a second.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache

from pydantic import TypeAdapter

from adbandit.domain.api_keys import STORED_KEY_PREFIX, CreatedKey, KeyInfo, KeyList, KeyRequest
from adbandit.domain.validation import parse_datetime
from adbandit.errors import FieldError, InvalidInputError, NotFoundError
from adbandit.storage.credentials import get_or_create_credentials, hash_key
from adbandit.storage.redis.client import RedisClient
from adbandit.storage.store_metadata import (
    StoreMetadata,
    read_store_metadata,
    update_store_metadata,
)

MAX_KEYS = 2000

type KeysByHash = dict[str, KeyInfo]

_KEYS_ADAPTER = TypeAdapter[KeysByHash](KeysByHash)


@lru_cache(maxsize=1)
def parse_keys(stored: str | None) -> KeysByHash:
    """Parse `StoreMetadata.api_keys`. The result is shared, so do not modify it."""
    return _KEYS_ADAPTER.validate_json(stored or "{}")


async def list_keys(client: RedisClient) -> KeyList:
    return KeyList(keys=list(parse_keys((await read_store_metadata(client)).api_keys).values()))


async def create_key(
    client: RedisClient, request: KeyRequest, base_url: str | None = None
) -> CreatedKey:
    """Add a key and drop expired ones. `base_url` defaults to that of the latest `serve`."""
    now = datetime.now(UTC).replace(microsecond=0)
    expires_at = parse_datetime(request.expires_at, UTC, end=True) if request.expires_at else None
    if expires_at and expires_at <= now:
        message = f"should be in the future (got {request.expires_at!r})"
        raise InvalidInputError.from_field_errors([FieldError("expires_at", message)])
    key = STORED_KEY_PREFIX + secrets.token_hex(24)
    fields = request.model_dump() | {"expires_at": expires_at}
    info = KeyInfo(id=secrets.token_hex(6), created_at=now, **fields)

    def add_key(keys: KeysByHash) -> KeysByHash:
        keys = {
            key_hash: other
            for key_hash, other in keys.items()
            if other.expires_at is None or other.expires_at > now
        } | {hash_key(key): info}
        if len(keys) > MAX_KEYS:
            raise InvalidInputError(f"a store holds up to {MAX_KEYS:,} keys; revoke some first")
        return keys

    await get_or_create_credentials(client)
    metadata = await _update_keys(client, add_key)
    # Browsers send no fragment to a server, so the key reaches no access log.
    link = f"{base_url or metadata.service_url or ''}/advertiser#{key}" if info.advertiser else None
    return CreatedKey(**info.model_dump(), key=key, link=link)


async def revoke_key(client: RedisClient, key_id: str) -> KeyInfo:
    revoked = next((info for info in (await list_keys(client)).keys if info.id == key_id), None)
    if revoked is None:
        raise NotFoundError(f"there is no key with id {key_id!r:.16}", "unknown_key")
    await _update_keys(
        client, lambda keys: {key_hash: info for key_hash, info in keys.items() if info != revoked}
    )
    return revoked


async def _update_keys(
    client: RedisClient, update: Callable[[KeysByHash], KeysByHash]
) -> StoreMetadata:
    def update_metadata(current: StoreMetadata) -> StoreMetadata:
        keys = update(parse_keys(current.api_keys))
        return replace(current, api_keys=_KEYS_ADAPTER.dump_json(keys).decode())

    return await update_store_metadata(client, update_metadata)
