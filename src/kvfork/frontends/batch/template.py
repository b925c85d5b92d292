"""`--prompt-template`: text in which `{name}` stands for a row's field.

`str.format` would trip over LaTeX and JSON, and could reach a value's attributes.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

# It takes in what `str.format` allows after a name, so that such a slot is refused as unknown.
_NAME = re.compile(r"\s*([^\W\d][\w .()#?/-]*?(?:[\[!:]\S*)?)\s*")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]{2,}\*?(?=\{)")  # Not `\n`, typed for a new line.


@dataclass(frozen=True)
class PromptTemplate:
    text: str
    names: tuple[str, ...]
    around: tuple[str, ...]  # The text before each name, and after the last.

    @classmethod
    def of(cls, given: str) -> Self:
        """From its text or its file."""
        try:
            is_file = bool(given) and (path := Path(given).expanduser()).exists()
        except (OSError, RuntimeError):  # Too long for a name, or `~` before no user's.
            is_file = False
        template = cls._parse(_read(path) if is_file else given)
        if not template.names:
            what = given if is_file else f"{given!r:.80} is no file, and"
            raise ValueError(
                f"--prompt-template {what} names no field. Write one as {{question}}: in single "
                "braces, and not straight after a LaTeX command"
            )
        return template

    def fill(self, values: Mapping[str, Any]) -> str:
        texts = [_as_text(name, values[name]) for name in self.names]
        if not any(map(str.strip, texts)):
            raise ValueError(f"{self.names[0]!r} is empty")
        return "".join(a + b for a, b in zip(self.around, [*texts, ""], strict=True))

    @classmethod
    def _parse(cls, text: str) -> Self:
        closing = _pairs(text)
        arguments = {match.end() for match in _LATEX_COMMAND.finditer(text)}
        names, around, doubles, at = [], [""], set[int](), 0
        while at < len(text):
            end = closing.get(at)
            if end is None or at - 1 in doubles:
                around[-1] += "" if at in doubles else text[at]
            elif closing.get(at + 1) == end - 1:
                doubles |= {at, end}
            elif at not in arguments and (name := _NAME.fullmatch(text, at + 1, end)):
                names.append(name[1])
                around.append("")
                at = end
            else:
                around[-1] += "{"
                if at in arguments:
                    arguments.add(end + 1)  # As `\frac` has two.
            at += 1
        return cls(text, tuple(names), tuple(around))


def _pairs(text: str) -> dict[int, int]:
    """Where each brace closes."""
    closing, opened = {}, []
    for at, character in enumerate(text):
        if character == "{":
            opened.append(at)
        elif character == "}" and opened:
            closing[opened.pop()] = at
    return closing


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").rstrip("\n")  # Editors add one.
    except UnicodeDecodeError:
        raise ValueError(f"--prompt-template {path} is not UTF-8: save it as that") from None
    except OSError as error:
        raise ValueError(f"cannot read --prompt-template {path}: {error.strerror}") from None


def _as_text(name: str, value: Any) -> str:
    if value is None:
        raise ValueError(f"{name!r} is null")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
