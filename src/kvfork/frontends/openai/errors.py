"""The API's error objects."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kvfork.text.tokenizer import TooLongError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error", 507: "server_error"}
_MAX_MESSAGE = 1500  # A message may quote what was sent.


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status = status
        self.param = param
        self.code = code

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """For an API that has other names for some fields."""
        if (old := self.param or "") not in names:
            return self
        message = re.sub(rf"\b{old}\b(?=:| is| must)", names[old], str(self), count=1)
        return ApiError(self.status, message, names[old], self.code)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def hung_up() -> ApiError:
    return ApiError(499, "the client hung up")


def check_limit(param: str, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(400, f"{what} is {size}, and this server's limit is {limit}", param)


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


def invalid(faults: Sequence[Mapping[str, Any]]) -> ApiError:
    """From Pydantic's errors for a body."""
    # A union fails once for each member, and the deepest failure is of the one that was meant.
    fault = max(faults, key=lambda one: len(one["loc"]))
    place = [part for part in fault["loc"] if not _is_union_member(part)]
    message = fault["msg"].removeprefix("Value error, ")
    if not place:
        return ApiError(400, message)
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    return ApiError(400, f"{param}: {message}", param)


def _is_union_member(part: object) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part)
