"""Who may send a request: the keys, and what stands in for one on loopback."""

import os
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server.identity import keys_in

# Browsers and proxies add these, and a page's script cannot take them off.
_RELAYED = ("origin", "referer", "sec-fetch-", "forwarded", "x-forwarded-", "x-real-ip", "via")


def check_access(scope: Scope, settings: ServerSettings, *, admin: bool) -> None:
    headers = Headers(scope=scope)
    admin_keys = [settings.admin_key] if settings.admin_key else []
    if admin and admin_keys:
        _check_key(headers, admin_keys, "admin key")
    elif settings.api_keys:
        _check_key(headers, settings.api_keys + admin_keys, "API key")
    if admin and not admin_keys:
        _check_local(scope, headers)


def is_loopback(host: str) -> bool:
    return bool((address := _address(host)) and address.is_loopback)


def _check_key(headers: Headers, keys: Iterable[str], what: str) -> None:
    if not any(
        compare_digest(given, os.fsencode(key)) for key in keys for given in keys_in(headers)
    ):
        raise ApiError(401, f"the {what} is missing or wrong", code="invalid_api_key")


def _check_local(scope: Scope, headers: Headers) -> None:
    """Any page that the operator opens can reach loopback, and any proxy in front of it."""
    if relayed := next((name for name in headers if name.startswith(_RELAYED)), None):
        cause = f"this one has the header {relayed}, as a web page's or a proxy's has"
    elif not _names_this_machine(headers.get("host", "")):
        # A page whose own name now resolves to loopback sends that name.
        cause = "this one's Host is neither localhost nor a loopback address"
    elif not all(end and is_loopback(end[0]) for end in (scope["server"], scope["client"])):
        cause = "this one did not come over loopback"
    else:
        return
    message = f"with no admin key, this route answers only local programs' requests, and {cause}"
    raise ApiError(403, message, code="permission_denied")


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    # TRL connects to 0.0.0.0 unless it is told otherwise.
    return name in ("localhost", "0.0.0.0") or is_loopback(name)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
