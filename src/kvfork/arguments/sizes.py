"""Amounts of memory as people write them."""

import re

from kvfork.arguments.checks import integer

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(name: str, value: int | str) -> int:
    """Bytes in an int, or in a text such as "2GiB" (powers of 1,024) or "2 GB" (of 1,000)."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f'{name} must be bytes or a size such as "2GiB", not {value!r}')
    digits, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return integer(name, int(float(digits) * unit), 1)
