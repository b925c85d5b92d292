"""Errors, as HTTP responses."""

import json
from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kvfork.frontends.openai.errors import ApiError, invalid

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def response_to(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _HEADERS.get(error.status)
    return Response(json.dumps(error.body()), error.status, headers, "application/json")


async def respond(_: Request, error: Exception) -> Response:
    # FastAPI wraps what is raised while it reads a body.
    for one in (error, error.__cause__):
        if isinstance(one, ApiError):
            return response_to(one)
    if isinstance(error, ClientDisconnect):
        return response_to(ApiError(499, "the client hung up"))
    if isinstance(error, RequestValidationError):
        return response_to(_invalid(error))
    if isinstance(error, HTTPException):
        return response_to(ApiError(error.status_code, error.detail), error.headers)
    return response_to(ApiError(500, "the server failed; its log has the cause"))


def _invalid(error: RequestValidationError) -> ApiError:
    faults = [{**one, "loc": one["loc"][1:]} for one in error.errors()]
    if faults[0]["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {faults[0]['ctx']['error']}")
    if error.errors()[0]["loc"][0] == "body" and not isinstance(error.body, dict):
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    return invalid(faults)
