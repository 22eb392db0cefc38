"""Decision ids: `PLACEMENT.TOKEN`, where the token is a signed payload in URL-safe base64.

The payload carries everything that feedback needs, so Redis stores no record per decision.
Version 2 appends an optional visitor tag and feature tokens to the fixed fields of version 1.
"""

import hashlib
import json
import math
import re
import struct
from binascii import a2b_base64, b2a_base64
from hmac import compare_digest
from typing import Any, NamedTuple

from adbandit.domain.limits import MAX_FEATURE_TOKENS
from adbandit.errors import InvalidDecisionIdError

FEATURE_TOKEN_BYTES = 3
VISITOR_TAG_BYTES = 3
ROTATION_GRACE_S = 60  # a worker that was cut off from Redis adopts a new secret late
HELD_OUT_FLAG, VISITOR_TAG_FLAG = 0x01, 0x02
VERSION_FLAGS = 0x20  # the high four bits of `flags` hold the version; they are 0 in version 1

_FIXED_FIELDS = struct.Struct("<6sIIhIHIIHBBH")
# Every part is a multiple of 3 bytes, so base64 has no padding bits that could vary.
_SIGNATURE_BYTES = 12
_ID_PATTERN = re.compile(
    rf"([A-Za-z0-9._-]{{1,64}})\.((?:[A-Za-z0-9_-]{{4}}){{16,{17 + MAX_FEATURE_TOKENS}}})"
)
_TO_URL_SAFE, _FROM_URL_SAFE = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")


class DecisionIdPayload(NamedTuple):
    """The order of the fields is the binary layout."""

    writer_id: bytes
    epoch: int
    time: int
    utc_offset_minutes: int
    reward_deadline: int
    holdout: int  # in units of 1 / HOLDOUT_SCALE
    sequence_number: int  # among the writer's decisions
    billing_number: int
    ad_id_checksum: int  # detects a number that was reused after a Redis rollback
    segment: int
    flags: int
    exploration_id: int  # 0 outside an exploration phase
    feature_tokens: bytes = b""
    visitor_tag: bytes = b""  # a short keyed hash of the request's `user`, for the click limit


_FLAGS_INDEX = DecisionIdPayload._fields.index("flags")
_TIME_INDEX = DecisionIdPayload._fields.index("time")


def _create_id_hash(secret: str) -> hashlib.blake2s:
    key = hashlib.sha256(secret.encode()).digest()
    return hashlib.blake2s(key=key, digest_size=_SIGNATURE_BYTES, person=b"decision")


class DecisionIdSigner:
    """Signs each id with the secret that was active at its decision's time.

    `rotations` is a JSON list of [activation time, secret], oldest first. Users are always hashed
    with the original `secret`, so a rotation keeps their frequency caps.
    """

    def __init__(self, secret: str, rotations: str | None = None) -> None:
        self.set_secrets(secret, rotations)

    def set_secrets(self, secret: str, rotations: str | None = None) -> None:
        schedule = [(-math.inf, secret), *json.loads(rotations or "[]")]
        self._id_hashes = [(start, _create_id_hash(text)) for start, text in reversed(schedule)]
        self._latest_start, self._latest_hash = self._id_hashes[0]
        key = hashlib.sha256(secret.encode()).digest()
        self._user_hash = hashlib.blake2s(key=key, digest_size=10, person=b"user")

    def sign(self, placement: bytes, fields: tuple[Any, ...], suffix: bytes = b"") -> bytes:
        """`fields` holds the fixed fields of a `DecisionIdPayload`, as a plain tuple for speed.

        `suffix` is the visitor tag, if `flags` announces one, and then the feature tokens.
        """
        payload = _FIXED_FIELDS.pack(*fields) + suffix
        signature = self._find_hash(fields[_TIME_INDEX]).copy()
        signature.update(payload + placement)
        token = b2a_base64(payload + signature.digest(), newline=False)
        return b"%b.%b" % (placement, token.translate(_TO_URL_SAFE))

    def verify(self, decision_id: str) -> tuple[str, DecisionIdPayload]:
        """Return the placement's name and the payload."""
        if match := _ID_PATTERN.fullmatch(decision_id):
            placement, token = match.groups()
            signed = a2b_base64(token.encode().translate(_FROM_URL_SAFE))
            payload = signed[:-_SIGNATURE_BYTES]
            decision = _parse_payload(payload)
            for delay_s in (0, ROTATION_GRACE_S):
                signature = self._find_hash(decision.time - delay_s).copy()
                signature.update(payload + placement.encode())
                if compare_digest(signature.digest(), signed[-_SIGNATURE_BYTES:]):
                    return placement, decision
        raise InvalidDecisionIdError("decision_id was not issued by this service, or is truncated")

    def _find_hash(self, time: int) -> hashlib.blake2s:
        if time >= self._latest_start:
            return self._latest_hash
        return next(id_hash for start, id_hash in self._id_hashes if time >= start)

    def hash_user(self, salt: str, user: str) -> str:
        digest = self._user_hash.copy()
        digest.update((salt + user).encode())
        return digest.hexdigest()

    def compute_visitor_tag(self, placement: str, user: str) -> bytes:
        digest = self._user_hash.copy()
        digest.update(f"{placement} {user}".encode())
        return digest.digest()[:VISITOR_TAG_BYTES]


def _parse_payload(payload: bytes) -> DecisionIdPayload:
    fields, suffix = _FIXED_FIELDS.unpack_from(payload), payload[_FIXED_FIELDS.size :]
    tag_size = VISITOR_TAG_BYTES if fields[_FLAGS_INDEX] & VISITOR_TAG_FLAG else 0
    return DecisionIdPayload._make((*fields, suffix[tag_size:], suffix[:tag_size]))
