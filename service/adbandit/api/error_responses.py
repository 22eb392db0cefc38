"""Converts exceptions to HTTP responses."""

import logging
from http import HTTPStatus

import orjson
import starlette.requests
import starlette.responses
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from adbandit import errors
from adbandit.api.messages import JSON_HEADER, Response
from adbandit.policies.registry import attribute_to_policy

MAX_FIELD_ERRORS = 100  # in one response
STATUS_BY_ERROR_CLASS: dict[type, int] = {
    errors.MalformedHttpError: 400,
    errors.InvalidDecisionIdError: 400,
    errors.UnauthorizedError: 401,
    errors.OriginNotAllowedError: 403,
    errors.NotFoundError: 404,
    errors.MethodNotAllowedError: 405,
    errors.RequestTimeoutError: 408,
    errors.DecisionExpiredError: 410,
    errors.PreconditionFailedError: 412,
    errors.PayloadTooLargeError: 413,
    errors.AdbanditError: 422,
    errors.HeadersTooLargeError: 431,
    errors.InternalError: 500,
    errors.PolicyError: 500,
    errors.UnavailableError: 503,
}
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}

logger = logging.getLogger("adbandit")


def get_status(error: errors.AdbanditError) -> int:
    """Return the status of the most specific class of `error`."""
    error_class = next(base for base in type(error).__mro__ if base in STATUS_BY_ERROR_CLASS)
    return STATUS_BY_ERROR_CLASS[error_class]


def get_public_detail(error: errors.AdbanditError) -> str:
    """Return the message for the client. A store error's own may contain Redis's address."""
    if error.code == errors.UnavailableError.code:
        return "Redis is unavailable; the server's log has the cause"
    return _replace_surrogates(str(error))


def convert_to_api_error(error: Exception) -> errors.AdbanditError:
    if isinstance(error, errors.AdbanditError):
        return error
    logger.error("unexpected error in a request", exc_info=error)
    if isinstance(policy_error := attribute_to_policy(error), errors.PolicyError):
        return policy_error
    return errors.InternalError("internal error in adbandit; the server's log has the traceback")


def build_error_response(error: errors.AdbanditError) -> Response:
    status = get_status(error)
    body: dict[str, object] = {"code": error.code, "detail": get_public_detail(error)}
    if isinstance(error, errors.InvalidInputError):
        field_errors = error.field_errors or [errors.FieldError("", str(error))]
        body["errors"] = [
            {"field": _replace_surrogates(field), "message": _replace_surrogates(message)}
            for field, message in field_errors[:MAX_FIELD_ERRORS]
        ]
    return status, [JSON_HEADER, *_HEADERS_BY_STATUS.get(status, ())], orjson.dumps(body)


async def handle_fastapi_error(
    request: starlette.requests.Request, exception: Exception
) -> starlette.responses.Response:
    """Give the errors of FastAPI's routes the same shape as those of the fast path."""
    error: errors.AdbanditError
    extra_headers = {}
    match exception:
        case starlette.requests.ClientDisconnect():
            return starlette.responses.Response(status_code=400)  # never sent
        case RequestValidationError():
            # The first item of `loc` is the parameter's location, such as "query".
            error = errors.InvalidInputError.from_field_errors(
                errors.build_field_errors(
                    details | {"loc": details["loc"][1:]} for details in exception.errors()
                )
            )
        case HTTPException(status_code=status):
            phrase = HTTPStatus(status).phrase.lower()
            error_class = errors.MethodNotAllowedError if status == 405 else errors.NotFoundError
            error = error_class(
                f"{request.method} {request.scope['path']:.200}: {phrase}; see /docs"
            )
            extra_headers = dict(exception.headers or {})
        case _:
            error = convert_to_api_error(exception)
    request.app.state.metrics.record_error(error)
    status, header_list, body = build_error_response(error)
    headers = {name.decode(): value.decode() for name, value in header_list}
    return starlette.responses.Response(body, status, headers | extra_headers)


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
