"""Anthropic's error objects."""

from kvfork.frontends.openai.errors import ApiError
from kvfork.text.tools import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    # Agents look for these words, to know that they must shorten the conversation.
    cue = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _TYPES.get(error.status, "invalid_request_error")
    cause: Json = {"type": kind, "message": f"{cue}{error}"}
    if error.param == "thread":  # The client's tool runner asks for one, and then does without.
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause}
