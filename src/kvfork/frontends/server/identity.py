"""Who has sent a request, as far as its headers and its connection tell."""

from starlette.datastructures import Headers
from starlette.requests import Request

from kvfork.frontends.openai.settings import ServerSettings


def keys_in(headers: Headers) -> list[bytes]:
    """The bearer token, and the key as Anthropic's clients send it."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return list(dict.fromkeys(filter(None, (key.encode("latin-1").strip() for key in keys))))


def identity_of(request: Request, settings: ServerSettings) -> str:
    parts: list[object] = [keys_in(request.headers) or request.headers.get("authorization", "")]
    if not settings.api_keys:  # Then anybody may send any token.
        # Anybody may claim to be a proxy too. So its header divides an address, and replaces none.
        parts += request.client and request.client.host, request.headers.getlist("x-forwarded-for")
    return repr(parts)
