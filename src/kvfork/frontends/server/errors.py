"""Errors, as HTTP responses."""

import json
from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from kvfork.frontends.anthropic.errors import error_body
from kvfork.frontends.openai.errors import ApiError, hung_up, invalid

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def speaks_anthropic(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def response_to(
    error: ApiError, scope: Scope, headers: Mapping[str, str] | None = None
) -> Response:
    body = error_body(error) if speaks_anthropic(scope) else error.body()
    headers = headers or _HEADERS.get(error.status)
    return Response(json.dumps(body), error.status, headers, "application/json")


async def respond(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    return response_to(_cause(request, error), request.scope, headers)


def _cause(request: Request, error: Exception) -> ApiError:
    # FastAPI wraps what is raised while it reads a body.
    for one in (error, error.__cause__):
        if isinstance(one, ApiError):
            return one
    if isinstance(error, ClientDisconnect):
        return hung_up()
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        asked, routes = request.scope["path"][:100], ", ".join(request.app.state.routes)
        message = f"there is no route {request.method} {asked}, only these: {routes}"
        return ApiError(error.status_code, message, code="unknown_url")
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    return ApiError(500, "the server failed; its log has the cause")


def _invalid(error: RequestValidationError) -> ApiError:
    faults = [{**one, "loc": one["loc"][1:]} for one in error.errors()]
    if faults[0]["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {faults[0]['ctx']['error']}")
    if error.errors()[0]["loc"][0] == "body" and not isinstance(error.body, dict):
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    return invalid(faults)
