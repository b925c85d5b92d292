"""JSON Schema's formats as patterns, of what both its validators and Pydantic accept.

llguidance's own have the 29th of every February, the year 0, leap seconds, and more of that kind.
"""

from typing import Any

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
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.){{1,3}}{_word_but(_RESERVED)}"
_HOSTNAME = rf"(?:{_LABEL}\.){{0,3}}{_LABEL}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_INTERFACE4 = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_INTERFACE6 = f"(?:{_ipv6()})/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_IN_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_REFERENCE = rf"{_URI}|(?:/?[a-zA-Z0-9._~-]+{_PATH}|/)?{_QUERY}"
# Regular expressions whose groups do not nest.
_SIGN = (
    r"(?:[^\\()\[\]{}*+?|^$]|\\[dDwWsS.\\()\[\]{}*+?|^$/]|\[\^?(?:a-z|A-Z|0-9|[a-zA-Z0-9_.])+\])"
)
_TIMES = r"(?:[*+?]\??|\{[0-9]{1,2},?\})?"
_RUN = rf"(?:{_SIGN}{_TIMES}|\|)*"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def _network4() -> str:
    """No bit is set past the prefix."""
    ways = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length - 1, 8)
        last = _BYTE if bits == 7 else f"(?:{'|'.join(map(str, range(0, 256, 128 >> bits)))})"
        ways.append(rf"(?:{_BYTE}\.){{{whole}}}{last}(?:\.0){{{3 - whole}}}/{length}")
    return "|".join(ways)


def _network6() -> str:
    """With a prefix of whole groups."""
    ways = (f"{_GROUP}(?::{_GROUP}){{0,{n - 1}}}::/{16 * n}" for n in range(1, 8))
    return "|".join(["::/0", f"(?:{_ipv6()})/128", *ways])


# Libraries mean different things by some of these names, so a schema's own pattern replaces them.
_UNLESS_PATTERN = {
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]{1,99}(?:/[1-9][0-9]{0,99}|\.[0-9]{1,99})?",
    "ipv4interface": _INTERFACE4,
    "ipv4network": _network4(),
    "ipv6interface": _INTERFACE6,
    "ipv6network": _network6(),
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipvanyinterface": f"{_INTERFACE4}|{_INTERFACE6}",
    "ipvanynetwork": f"{_network4()}|{_network6()}",
    "multi-host-uri": f"[a-z][a-z0-9+]*://{_AUTHORITY}{_PATH}{_QUERY}",
    "name-email": f"{_EMAIL}|[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>",
} | {
    f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
    for n in range(1, 9)
}
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "iri": _URI,
    "iri-reference": _REFERENCE,
    "json-pointer": _IN_POINTER,
    "regex": rf"\^?(?:{_SIGN}{_TIMES}|\||\((?:\?:)?{_RUN}\){_TIMES})*\$?",
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_IN_POINTER})",
    "uri": _URI,
    "uri-reference": _REFERENCE,
    "uri-template": r"(?:[a-zA-Z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(?:,\w+)*\})*",
}
# llguidance's own will do, except in a key, where it reads no format.
_BUILT_IN = {"hostname": _HOSTNAME, "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"}
_LONGEST = {"email": 254, "idn-email": 254, "name-email": 254}
_HTTP_URL_LENGTH = 2083  # Only this tells the schema of Pydantic's `HttpUrl` from that of any URL.


def rules_of(schema: dict[str, Any]) -> dict[str, object] | None:
    """A schema to stand for its format, which is empty for a mere note. None to keep the format."""
    if not isinstance(name := schema.get("format"), str) or name in _BUILT_IN:
        return None
    pattern = _PATTERNS.get(name) or ("pattern" not in schema and _UNLESS_PATTERN.get(name))
    if (name, schema.get("maxLength")) == ("uri", _HTTP_URL_LENGTH):
        pattern = _WEB
    if not pattern:
        return {}
    return {"pattern": f"^(?:{pattern})$"} | (
        {"maxLength": _LONGEST[name]} if name in _LONGEST else {}
    )


def key_pattern(name: str) -> str | None:
    pattern = (_PATTERNS | _UNLESS_PATTERN | _BUILT_IN).get(name)
    return pattern and f"^(?:{pattern})$"
