"""A chat template that takes the place of a tokenizer's own."""

import json
import os
import re
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def read_template(given: object) -> str:
    """From its text, or from the path of a Jinja file or of a JSON file with `chat_template`."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"chat_template must be text or a path, not {type(given).__name__}")
    if isinstance(given, str) and _is_jinja(given):
        return given
    path = Path(given).expanduser()
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            text = dict(json.loads(text)).get("chat_template", "")
    except OSError as error:
        raise ValueError(
            f"chat_template {os.fspath(given)!r} is neither Jinja text nor a file that can be "
            f"read: {error.strerror}"
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"chat_template {path} is not UTF-8: save it as that") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read chat_template {path}: {error}") from None
    if not (isinstance(text, str) and _is_jinja(text)):
        raise ValueError(f"chat_template {path} does not hold one Jinja template in UTF-8")
    return text


def with_template(tokenizer: "PreTrainedTokenizerBase", text: str) -> "PreTrainedTokenizerBase":
    """A shallow copy, since the tokenizer may be the user's."""
    from jinja2 import TemplateSyntaxError

    tokenizer = copy(tokenizer)
    tokenizer.chat_template = text
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template, line {error.lineno}: {error.message}") from None
    except Exception:  # A sound template may refuse this conversation.
        pass
    return tokenizer


def with_date(
    tokenizer: "PreTrainedTokenizerBase", date: datetime
) -> "PreTrainedTokenizerBase | None":
    """A copy whose templates spell this date out, since they can be passed no function.

    None if none of them asks for the time.
    """

    def fixed(text: str) -> str:
        return _NOW.sub(lambda call: json.dumps(date.strftime(call[2]), ensure_ascii=False), text)

    old: Any = tokenizer.chat_template or ""
    new: Any = {name: fixed(old[name]) for name in old} if isinstance(old, dict) else fixed(old)
    if new == old:
        return None
    tokenizer = copy(tokenizer)
    tokenizer.chat_template = new
    return tokenizer


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
