"""Calls that are JSON objects with a name and arguments, alone or in a list."""

from collections.abc import Callable

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Wait
from kvfork.text.replies.format import Markers
from kvfork.text.replies.strings import dumped
from kvfork.text.replies.values import JSON, read_key, read_value
from kvfork.text.tools import Json, load_json

_ARGUMENTS = ("arguments", "parameters")


def read_object(calls: Calls, *, needs_arguments: bool = False) -> Wait[None]:
    """All but `calls.end`. What `needs_arguments` may otherwise be an answer that has a name."""
    text, name, given = calls.text, None, False
    yield from text.expect("{")
    while True:
        key = yield from read_key(text, JSON)
        if key == "name" and name is None:
            name = yield from read_value(text, JSON)
            if given or not needs_arguments:
                calls.begin(name)
        elif key in _ARGUMENTS and not given:
            given = True
            if name is not None and needs_arguments:
                calls.begin(name)
            yield from read_arguments(calls)
        elif key in ("type", "id"):
            yield from read_value(text, JSON)
        else:
            raise ValueError("not a call")
        if (yield from text.expect(",", "}")) == "}":
            return


def read_arguments(calls: Calls) -> Wait[None]:
    """An object, or a string that holds one."""
    yield from calls.text.space()
    if not calls.text.is_at('"'):
        yield from calls.read_arguments(JSON)
    elif isinstance(arguments := load_json((yield from read_value(calls.text, JSON))), dict):
        calls.write(dumped(arguments)[:-1])
    else:
        raise ValueError("no arguments")


def read_list(calls: Calls, read: Callable[[Calls], Wait[None]], markers: Markers) -> Wait[None]:
    """Each call is whole by itself. One may stand alone, with no brackets."""
    text = calls.text
    listed = markers.open.endswith("[") or (yield from text.skip_spaced("["))
    while True:
        yield from read(calls)
        calls.end()
        if not listed:
            break
        comma = yield from text.skip_spaced(",")
        if (yield from text.skip_spaced("]")) or not comma:
            break
    if markers.close:
        yield from text.skip_spaced(markers.close)


def fields_of(call: Json) -> Json:
    return {name: call["function"][name] for name in ("name", "arguments")}
