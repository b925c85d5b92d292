"""The API's error objects."""

import json
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kvfork.text.codec import TooLongError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_MAX_MESSAGE = 1000  # A message may quote what was sent.


class ApiError(HTTPException):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message[:_MAX_MESSAGE], _HEADERS.get(status))
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status_code, self.headers, "application/json")


@contextmanager
def blaming(param: str | None, max_length: int, params: Container[str] = ()) -> Iterator[None]:
    """Turn the library's refusals into a 400. Those of other `params` begin with the name."""
    try:
        yield
    except TooLongError as error:
        # Clients look for these words, to know that they must shorten the conversation.
        message = f"This model's maximum context length is {max_length} tokens. However, "
        message += f"{param or 'the request'}: {error}"
        raise ApiError(400, message, param, "context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        if (name := str(error).partition(" ")[0].rstrip(":")) in params:
            raise ApiError(400, str(error), name) from None
        raise ApiError(400, f"{param}: {error}" if param else str(error), param) from None


async def respond(_: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _invalid(error).response()
    if isinstance(error, HTTPException):
        routing = ApiError(error.status_code, error.detail)
        routing.headers = error.headers
        return routing.response()
    return ApiError(500, "the server failed; its log has the cause").response()


def _invalid(error: RequestValidationError) -> ApiError:
    # A union fails once for each member, and the deepest failure is of the one that was meant.
    fault = max(error.errors(), key=lambda one: len(one["loc"]))
    if fault["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {fault['ctx']['error']}")
    place = [part for part in fault["loc"][1:] if not _is_union_member(part)]
    message = fault["msg"].removeprefix("Value error, ")
    if not place and isinstance(error.body, dict):
        return ApiError(400, message)
    if not place:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    return ApiError(400, f"{param}: {message}", param)


def _is_union_member(part: object) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part)
