"""Samples on a terminal, as they are drawn."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import asdict, fields

from kvfork.frontends.cli.terminal import printable
from kvfork.outputs import Delta, Output


def show(deltas: Iterable[Delta], json_head: dict[str, int] | None) -> list[Output]:
    """As a line of JSON for each delta, or as one sample's text after another's."""
    drawn, unshown = defaultdict[int, list[Delta]](list), defaultdict[int, deque[Delta]](deque)
    current, begun = 0, False
    for delta in deltas:
        drawn[delta.index].append(delta)
        if json_head:
            print(json.dumps(json_head | asdict(delta)), flush=True)
            continue
        unshown[delta.index].append(delta)
        while unshown[current]:
            one = unshown[current].popleft()
            text = ("" if begun else f"[{current}]\n    ") + one.text.replace("\n", "\n    ")
            print(printable(text), end="\n\n" if one.finish_reason else "", flush=True)
            current, begun = current + bool(one.finish_reason), not one.finish_reason
    return [_joined(drawn[index]) for index in sorted(drawn)]


def _joined(deltas: list[Delta]) -> Output:
    whole = {field.name: getattr(deltas[-1], field.name) for field in fields(Delta)}
    for name, last in whole.items():
        if isinstance(last, list):
            whole[name] = [one for delta in deltas for one in getattr(delta, name) or ()]
    whole["text"] = "".join(delta.text for delta in deltas)
    return Output(**whole)
