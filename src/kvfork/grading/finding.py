"""Where a text gives its final answer. No pattern here takes more than linear time."""

import re

from kvfork.grading.numbers import DECIMAL, MINUS

_NUMBER = (
    rf"(?:(?<![\w)])[-{MINUS}])?(?:\\?\$)?(?<!\w)(?<![a-zA-Z]\^)(?<!\d\.)(?!(?<=\.)\.)"
    rf"{DECIMAL}(?:[eE][-+]?\d\d?\b| \d\d?/\d\d?\b|/\d+)?(?:\\?%)?"
)
# A dollar sign opens maths only as it does in Markdown, so "$5 and $6" are two prices.
_LATEX = (
    r"\$\$(?P<a>[^$]{1,1000})\$\$"
    r"|\\\[(?P<b>(?:[^\\]|\\[^][]){1,1000})\\\]"
    r"|\\\((?P<c>(?:[^\\\n]|\\[^()]){1,1000})\\\)"
    r"|(?<![\\\d])\$(?P<d>(?!\s)(?:\\.|[^\\$\n]){1,1000})(?<![\s(])\$(?!\d)"
    r"|(?P<e>-?\\[dt]?frac\{\d{1,99}\}\{\d{1,99}\}|-?\d{0,9}(?:\\sqrt\{\d{1,99}\}|\\pi\b))"
)
_MATHS = re.compile(rf"(?=[-{MINUS}$\\.\d])(?:{_LATEX}|(?P<f>{_NUMBER}))", re.ASCII)
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_UNBRACED = re.compile(r"\\boxed +([^\s${}]+)")
_HASHES = re.compile(r"(?<!#)####(?!#)(.*)")
_ONLY_NUMBER = re.compile(rf"{_NUMBER}\.?", re.ASCII)
_ANNOUNCED = re.compile(r"answer(?:\*\*)?(?:( is\b):?|:)[\s*]*", re.IGNORECASE)
_MIXED = re.compile(r"(-?\d+) (\d+)/(\d+)")
_GOES_ON = re.compile(r" ?[-+*/=^x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}] ?[$(\d]|\. +\S")
_COMMAND = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w{0,2}\{[^{}]*\}|\\[a-zA-Z]+")
_WORD, _LETTER = re.compile(r"[^\W\d_]{2}"), re.compile(r"[^\W\d_]")


def marked_answer(text: str) -> str | None:
    """What is in the last box, as in MATH, or after `####` in the last line, as in GSM8K."""
    if boxed := _boxed(text):
        return boxed
    match = _HASHES.search(text.rstrip().rpartition("\n")[2])
    return match[1].strip() or None if match else None


def final_answer(text: str) -> str | None:
    """Of a model's solution to a problem in maths."""
    return _boxed(text) or _after_hashes(text) or _announced(text) or _bare(text) or _last(text)


def reference_answer(text: str) -> str:
    """Of a data set's solution, or its bare answer, which may be a word or any LaTeX."""
    if marked := marked_answer(text):
        return marked
    text = text.strip()
    if (whole := _MATHS.fullmatch(text)) and whole.lastgroup:
        return whole[whole.lastgroup].strip()
    is_prose = len(re.findall(r"\b[^\W\d_]{2,} ", _COMMAND.sub("", text))) >= 2
    return (is_prose and final_answer(text)) or text


def last_match(pattern: re.Pattern[str], text: str) -> str | None:
    """Or of that match, the first group that took part."""
    for match in reversed(list(pattern.finditer(text))):
        groups = [group for group in match.groups() if group is not None]
        if answer := (groups or [match[0]])[0].strip():
            return answer
    return None


def _boxed(text: str) -> str | None:
    if "\\boxed" not in text and "\\fbox" not in text:
        return None
    opened: list[int | None] = []
    last = (0, 0)
    for match in _BRACE.finditer(text):
        if match[0] == "}":
            if opened and (start := opened.pop()) and match.start() > start > last[0]:
                last = start, match.start()
        elif match[0].endswith("{") and match[0] != "\\{":
            opened.append(None if match[0] == "{" else match.end())
    return text[slice(*last)].strip() or next(reversed(_UNBRACED.findall(text)), None)


def _after_hashes(text: str) -> str | None:
    """Only a number, since `####` also begins a heading in Markdown."""
    lines = _HASHES.findall(text) if "####" in text else []
    numbers = (line for line in map(str.strip, reversed(lines)) if _ONLY_NUMBER.fullmatch(line))
    return next(numbers, "").removesuffix(".") or None


def _announced(text: str) -> str | None:
    """What follows the last "answer is" or "answer:" at once, unless that begins a solution."""
    if not (found := list(_ANNOUNCED.finditer(text))):
        return None
    announcement, rest = found[-1], text[found[-1].end() :]
    if bare := _bare(rest.partition("\n")[0]):
        return bare
    first = _MATHS.match(rest)
    if not first:
        return None
    goes_on = _GOES_ON.match(rest, first.end())
    is_list_item = "\n" in announcement[0]
    if goes_on and (is_list_item or not goes_on[0].startswith(".")):
        return None
    # With no sum before it, "Answer:" heads the work, as in GSM8K's prompts.
    heads = not announcement[1] and "=" not in text[: announcement.start()]
    return None if heads and _MATHS.search(rest, first.end()) else _content(first)


def _bare(text: str) -> str | None:
    """A line of maths with no word in it."""
    text = text.strip().removesuffix(".").strip("*").removesuffix(".")
    if "\n" in text or _WORD.search(_COMMAND.sub("", text)) or not any(map(str.isalnum, text)):
        return None
    if text.count("{") != text.count("}"):
        return None
    whole = _MATHS.fullmatch(text)
    return _content(whole) if whole else _result(text)


def _last(text: str) -> str | None:
    last = None
    for last in _MATHS.finditer(text):  # noqa: B007
        pass
    return _content(last) if last else None


def _content(match: re.Match[str]) -> str | None:
    return _result(match[match.lastgroup or 0])


def _result(maths: str) -> str | None:
    """A sum that is worked out stands for its result. An equation with a variable stays whole."""
    if mixed := _MIXED.fullmatch(maths):
        return mixed.expand(r"\1\\frac{\2}{\3}")
    left, _, right = maths.rpartition("=")
    is_worked = left and not _LETTER.search(_COMMAND.sub("", left).replace(" x ", ""))
    return (right if is_worked else maths).strip().rstrip(".,") or None


def compile_pattern(pattern: str | re.Pattern[str], name: str = "vote pattern") -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{name} {pattern!r} is no regular expression: {error}") from None
