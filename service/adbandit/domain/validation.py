"""Validated types and parsers for ids, URLs, origins and times."""

import re
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Annotated
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from adbandit.errors import InvalidInputError

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
_AUTHORITY_PATTERN = re.compile(r"([^\\]*@)?(\[.+]|[^ :<>\\^|\"]+)(:\d{1,5})?")


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields, type coercion, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


def validate_fields[Model: BaseModel](model: type[Model], fields: Mapping[str, object]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InvalidInputError.from_validation(error) from None


def validate_id(text: str, kind: str) -> str:
    if not re.fullmatch(ID_PATTERN, text):
        raise InvalidInputError(
            f"{kind} id {text!r:.80} is not allowed; use 1 to 64 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return text


def validate_http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should start with http:// or https:// and a host")
    if not url.isprintable() or url != url.strip():
        raise ValueError("should have no line breaks, control characters or outer spaces")
    if not _AUTHORITY_PATTERN.fullmatch(parts.netloc):
        raise ValueError("should have a plain host, and a number for any port")
    return url


def parse_datetime(text: str, zone: tzinfo, end: bool = False) -> datetime:
    """Parse an ISO 8601 time, in `zone` unless it has an offset.

    A date without a time means the start of that day, or with `end` the start of the next.
    """
    try:
        parsed = datetime.combine(date.fromisoformat(text) + timedelta(days=end), time())
    except ValueError:
        parsed = datetime.fromisoformat(text)
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)


def parse_interval(start: str | None, end: str | None, zone: tzinfo) -> tuple[float, float]:
    """Return the half-open interval in Unix time. An omitted bound is infinite."""
    return (
        parse_datetime(start, zone).timestamp() if start else float("-inf"),
        parse_datetime(end, zone, end=True).timestamp() if end else float("inf"),
    )


def _normalize_origin(origin: str) -> str:
    """Return the form that browsers send: lower case, with no path and no default port."""
    if origin == "*":
        return origin
    parts = urlsplit(validate_http_url(origin))
    if parts.path.strip("/") or parts.query or parts.fragment or re.search("[*@]", parts.netloc):
        raise ValueError('should be a scheme and one host, such as https://news.example, or "*"')
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{host.encode('idna').decode()}"


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("should be a time zone such as UTC or Europe/Paris") from None
    return name


def _validate_time_text(value: object) -> str:
    text = value.isoformat() if isinstance(value, date) else value
    try:
        if isinstance(text, str) and 1970 <= datetime.fromisoformat(text).year < 9999:
            return text
    except ValueError:
        pass
    raise ValueError("should be a date or time such as 2027-03-01 or 2027-03-01T09:00:00+01:00")


Id = Annotated[str, Field(pattern=ID_PATTERN)]
Url = Annotated[str, Field(max_length=4096), AfterValidator(validate_http_url)]
Origin = Annotated[str, AfterValidator(_normalize_origin)]
TimeText = Annotated[str, BeforeValidator(_validate_time_text)]
TimezoneName = Annotated[str, Field(max_length=64), AfterValidator(_validate_timezone)]
Share = Annotated[float, Field(ge=0, le=1)]
