"""Fits a conversation to a chat template, which may pass over a message without a word."""

import re
import secrets
from collections.abc import Callable, Iterator

from kvfork.text.tools import Json

Render = Callable[[list[Json]], str]
_Numbered = list[tuple[int, Json]]  # Each message with its index in the user's conversation.

_INSTRUCTIONS = ("system", "developer")


def render_whole(messages: list[Json], render: Render, movable: int) -> str:
    """The prompt, with every message's text in it.

    Where the template has one place for instructions, they are joined there. Only those among the
    first `movable` messages may pass others for that.
    """
    failure = None
    for layout in _layouts(list(enumerate(messages)), movable):
        if lost := _lost(layout, render):
            layout = [part for one in layout for part in _apart(one, lost)]
            lost = _lost(layout, render)
        try:
            text = render([message for _, message in layout])
        except ValueError as error:
            failure = failure or error
            continue
        if not lost:
            return text
        failure = ValueError(
            f"the chat template would leave out the text of message {min(lost)} (role "
            f"{messages[min(lost)]['role']!r}): move it to another message, or use another template"
        )
    assert failure
    raise failure


def _layouts(messages: _Numbered, movable: int) -> Iterator[_Numbered]:
    """As they are; with the opening instructions joined; and with later ones joined to those."""
    yield messages
    given = [index for index, message in messages if message["role"] in _INSTRUCTIONS]
    opening = [index for place, index in enumerate(given) if index == place]
    if len(opening) > 1:
        yield _joined(messages, opening)
    if later := [index for index in given[len(opening) :] if index < movable]:
        yield _joined(messages, opening + later)


def _joined(messages: _Numbered, indices: list[int]) -> _Numbered:
    text, taken = "\n\n".join(messages[index][1]["content"] for index in indices), set(indices)
    first = indices[0], {"role": "system", "content": text}
    return [first, *(one for one in messages if one[0] not in taken)]


def _apart(numbered: tuple[int, Json], lost: set[int]) -> _Numbered:
    """Some templates show a message's calls or its text, but not both."""
    index, message = numbered
    if index not in lost or "tool_calls" not in message:
        return [numbered]
    said = {"role": message["role"], "content": message["content"]}
    return [(index, said), (index, message | {"content": ""})]


def _lost(messages: _Numbered, render: Render) -> set[int]:
    """A marker stands for each text, which the template might trim, escape or have of its own."""
    nonce, marked, expected = str(10**12 + secrets.randbelow(10**12)), [], set()
    for index, message in messages:
        if not isinstance(content := message["content"], str) or content.strip():
            message = message | {"content": f"{nonce}{index:07}"}
            expected.add(index)
        marked.append(message)
    try:
        text = render(marked)
    except ValueError:  # It refuses the messages themselves too, or else it reads their text.
        return set()
    return expected - set(map(int, re.findall(rf"{nonce}(\d{{7}})", text)))
