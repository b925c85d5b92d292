"""Text on its way to a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a user's text cannot drive the screen."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)
