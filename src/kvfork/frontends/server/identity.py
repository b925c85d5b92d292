"""Who has sent a request, as far as its headers and its connection tell."""

from starlette.requests import Request

from kvfork.frontends.openai.settings import ServerSettings


def bearer_token(authorization: str) -> bytes | None:
    scheme, _, token = authorization.encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else None


def identity_of(request: Request, settings: ServerSettings) -> str:
    authorization = request.headers.get("authorization", "")
    parts: list[object] = [bearer_token(authorization) or authorization]
    if not settings.api_keys:  # Then anybody may send any token.
        # Anybody may claim to be a proxy too. So its header divides an address, and replaces none.
        parts += request.client and request.client.host, request.headers.getlist("x-forwarded-for")
    return repr(parts)
