"""JSON Schema's formats as patterns, of what both its validators and Pydantic accept.

llguidance's own have the 29th of every February, the year 0, leap seconds, and more of that kind.
"""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"

# Short enough for a `timedelta`. As in RFC 3339, no unit between two others is left out.
_Y, _M, _D, _H, _S = (
    f"[0-9]{{1,{digits}}}{unit}" for digits, unit in zip("56759", "YMDHS", strict=True)
)
_PERIOD = f"(?:{_Y}(?:{_M}(?:{_D})?)?|{_M}(?:{_D})?|{_D})"
_SPAN = f"T(?:{_H}(?:{_M}(?:{_S})?)?|{_M}(?:{_S})?|{_S})"
_DURATION = f"P(?:{_PERIOD}(?:{_SPAN})?|{_SPAN}|[0-9]{{1,7}}W)"

_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"

# With no double hyphen, which would make it a name in Punycode; and not ending as a number does.
_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,30}"
_HOST = rf"(?:{_LABEL}\.){{0,7}}"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_IN_PATH = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_AUTHORITY = (
    rf"(?:[a-zA-Z0-9._~-]+(?::[a-zA-Z0-9._~-]*)?@)?"
    rf"(?:{_HOST}[a-zA-Z](?:-?[a-zA-Z0-9]){{0,30}}|{_IPV4})(?::{_PORT})?"
)
_PATH = f"(?:/{_IN_PATH}*)*"
_QUERY = rf"(?:\?(?:{_IN_PATH}|[/?])*)?(?:#(?:{_IN_PATH}|[/?])*)?"

_ATOM = "[a-zA-Z0-9!#$%'*+/=?^_`{|}~-]+"
_RESERVED = ("arpa", "invalid", "local", "localhost", "onion", "test")  # No mail goes to these.


def _word_but(words: tuple[str, ...], start: str = "") -> str:
    """The rest of a lower-case word of two letters or more, that begins with `start`."""
    nexts = sorted({word[len(start)] for word in words if word.startswith(start) and word != start})
    others = "".join(sorted(set("abcdefghijklmnopqrstuvwxyz") - set(nexts)))
    ways = [f"[{others}][a-z]{{{int(not start)},15}}"]
    ways += [letter + _word_but(words, start + letter) for letter in nexts]
    return f"(?:{'|'.join(ways)})" + "?" * (len(start) > 1 and start not in words)


def _ipv6() -> str:
    group = "[0-9a-fA-F]{1,4}"

    def groups(most: int) -> str:
        return f"(?:{group}(?::{group}){{0,{most - 1}}})?" if most else ""

    shortened = (f"{groups(before)}::{groups(7 - before)}" for before in range(8))
    return "|".join([f"{group}(?::{group}){{7}}", *shortened])


# These schemes need a host, and `file` one with no user or port.
_OTHER_SCHEME = _word_but(("file", "ftp", "http", "https", "ws", "wss"))
_WEB = f"https?://{_AUTHORITY}{_PATH}{_QUERY}"
_URI = (
    f"(?:(?:https?|ftp|wss?|s3|{_OTHER_SCHEME}(?:[+][a-z0-9]+)?)://{_AUTHORITY}{_PATH}"
    f"|file://(?:/{_IN_PATH}*)+|{_OTHER_SCHEME}:{_IN_PATH}+{_PATH}){_QUERY}"
)
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.){{1,3}}{_word_but(_RESERVED)}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _URI,
}
_LONGEST = {"email": 254}
_HTTP_URL_LENGTH = 2083  # Only this tells the schema of Pydantic's `HttpUrl` from that of any URL.


def rules_of(name: object, max_length: object) -> dict[str, object] | None:
    """A schema to stand for a format. None if llguidance's own will do, or will refuse it."""
    if not isinstance(name, str) or name not in _PATTERNS:
        return None
    pattern = _WEB if (name, max_length) == ("uri", _HTTP_URL_LENGTH) else _PATTERNS[name]
    return {"pattern": f"^(?:{pattern})$"} | (
        {"maxLength": _LONGEST[name]} if name in _LONGEST else {}
    )
