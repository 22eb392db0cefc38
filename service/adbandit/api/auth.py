"""Resolves an Authorization header to the permissions of a configured or stored API key."""

import hashlib
import time

from adbandit.api.config import ApiKeys
from adbandit.domain.api_keys import Permissions, Role
from adbandit.errors import UnauthorizedError
from adbandit.serving.engine import Engine
from adbandit.storage.api_keys import parse_keys
from adbandit.storage.credentials import StoreCredentials, hash_key


class Authorizer:
    """Each method takes the value of the Authorization header."""

    def __init__(self, configured_keys: ApiKeys, engine: Engine) -> None:
        self._configured_keys, self._engine = configured_keys, engine
        self._load_keys(engine.credentials)

    def authenticate(self, authorization: bytes | None, *roles: Role) -> Permissions | None:
        """Return None unless the key is known, unexpired and, with `roles`, has one of them."""
        if self._engine.credentials is not self._credentials:
            self._load_keys(self._engine.credentials)
        scheme, _, token = (authorization or b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return None
        # A lookup by hash reveals nothing about a key through its timing.
        for granted in self._permissions_by_hash.get(hashlib.sha256(token.strip()).hexdigest(), ()):
            is_expired = granted.expires_at and granted.expires_at.timestamp() <= time.time()
            if not is_expired and (granted.role in roles or not roles):
                return granted
        return None

    def has_role(self, authorization: bytes | None, role: Role) -> bool:
        """An admin key has every role."""
        return self.authenticate(authorization, role, "admin") is not None

    def can_read(self, authorization: bytes | None) -> bool:
        return self.has_role(authorization, "read")

    def can_manage(self, authorization: bytes | None) -> bool:
        return self.has_role(authorization, "admin")

    def _load_keys(self, credentials: StoreCredentials) -> None:
        self._credentials = credentials
        self._permissions_by_hash: dict[str, list[Permissions]] = {
            key_hash: [info] for key_hash, info in parse_keys(credentials.api_keys).items()
        }
        key_by_role: dict[Role, str | None] = {
            "admin": self._configured_keys.admin_key or credentials.admin_key,
            "read": self._configured_keys.read_key,
            "serving": self._configured_keys.serving_key,
        }
        for role, key in key_by_role.items():
            if key:  # one value may be configured for several roles
                permissions = self._permissions_by_hash.setdefault(hash_key(key), [])
                permissions.append(Permissions(role=role))


def build_unauthorized_error(role: Role) -> UnauthorizedError:
    """`role` is the least privileged one that permits the request."""
    keys = "the admin key" if role == "admin" else f"the {role} key or the admin key"
    return UnauthorizedError(f"this request needs {keys}, sent as 'Authorization: Bearer <key>'")


def select_advertiser(scope: str | None, requested: str | None) -> str | None:
    """Return the advertiser to filter by. A report key, which has a `scope`, may not change it."""
    if scope and requested not in (None, scope):
        raise build_unauthorized_error("read")
    return scope or requested
