"""Branches as plain data, with whatever they share written once."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

import numpy as np
from transformers.utils.chat_template_utils import get_json_schema

from kvfork.arguments.checks import flag, integer, optional
from kvfork.client.forest import BranchState, Place
from kvfork.client.saving.file import Arrays
from kvfork.engine.limits import Limits
from kvfork.params import StructuredOutputsParams, optional_lora
from kvfork.structured.constraint import Constraint
from kvfork.text.chat import Chat, Turn
from kvfork.text.tokens import Tokens

T = TypeVar("T")
_PATH_BYTES = 16


class SavedBranch(NamedTuple):
    state: BranchState
    place: Place
    forks: int  # How many it has had, which numbers the next.


class _List(list[Any]):
    """Entries that refer to earlier ones by their index."""

    def __init__(self) -> None:
        self._indices: dict[int, int] = {}

    def add(
        self,
        item: T | None,
        entry: Callable[[T, int | None], Any],
        before: Callable[[T], T | None] = lambda _: None,
        key: Callable[[T], object] = lambda item: item,
    ) -> int | None:
        """The index of an item's entry, which is made if need be, after those before it."""
        new = []
        while item is not None and id(key(item)) not in self._indices:
            new.append(item)
            item = before(item)
        index = None if item is None else self._indices[id(key(item))]
        for one in reversed(new):
            self.append(entry(one, index))
            index = self._indices[id(key(one))] = len(self) - 1
        return index


def encode(branches: list[SavedBranch]) -> Arrays:
    runs, places, options, turns, chats, grammars, constraints = (_List() for _ in range(7))
    longest: dict[int, Tokens] = {}  # A run is written only as far as some branch has it.

    def run_of(tokens: Tokens, parent: int | None) -> Any:
        if tokens.parent and parent is not None:
            reach(parent, tokens.parent)
        return {
            "parent": parent,
            "start": tokens.start,
            "salt": None if tokens.parent else tokens.salt,
            "lora": None if tokens.parent else tokens.lora,
        }

    def reach(run: int, tokens: Tokens) -> None:
        longest[run] = max(longest.get(run, tokens), tokens, key=lambda one: one.length)

    def turn_of(turn: Turn, before: int | None) -> Any:
        return {"before": before, "start": turn.start, "stop": turn.stop, "messages": turn.messages}

    def chat_of(chat: Chat, _: object) -> Any:
        return {
            "options": options.add(chat.options, lambda some, _: dict(some)),
            "last": turns.add(chat.last, turn_of, lambda turn: turn.before),
            "torn_from": chat.torn_from,
        }

    def constraint_of(one: Constraint, earlier: int | None) -> Any:
        grammar = grammars.add(one.grammar, lambda grammar, _: asdict(grammar))
        return {"shape": grammar, "start": one.start, "earlier": earlier}

    entries = []
    for state, place, forks in branches:
        run = runs.add(state.tokens, run_of, lambda one: one.parent, lambda one: one.own()[0])
        assert run is not None
        reach(run, state.tokens)
        entries.append({
            "run": run, "length": state.tokens.length, "prompt_length": state.prompt_length,
            "path": state.path.hex(), "finished": state.finished, "forks": forks,
            "place": places.add(place, lambda one, up: [up, one.number], lambda one: one.parent),
            "chat": chats.add(state.chat, chat_of),
            "constraint": constraints.add(state.constraint, constraint_of, lambda one: one.earlier),
        })  # fmt: skip
    ids, logprobs = [np.empty(0, np.int32)], [np.empty(0, np.float64)]
    for index, entry in enumerate(runs):
        (own, drawn), count = longest[index].own(), longest[index].length - entry["start"]
        entry |= {"count": count, "drawn": drawn is not None}
        ids.append(np.array(own[:count], np.int32))
        logprobs += [] if drawn is None else [np.array(drawn[:count], np.float64)]
    tree = {
        "branches": entries, "runs": runs, "places": places, "chats": chats, "shapes": grammars,
        "constraints": constraints, "options": options, "turns": turns,
    }  # fmt: skip
    return {
        "tree": np.frombuffer(bytearray(json.dumps(tree, default=_plain).encode()), np.uint8),
        "token_ids": np.concatenate(ids),
        "logprobs": np.concatenate(logprobs),
    }


def decode(
    arrays: Arrays, version: int, limits: Limits, new_root: Callable[[], Place]
) -> list[SavedBranch]:
    tree = json.loads(arrays["tree"].tobytes())
    if version == 1:
        _migrate_from_v1(tree)
    runs = _runs(
        tree["runs"], limits.tokenizer.check(arrays["token_ids"].tolist()), arrays["logprobs"]
    )
    chats, constraints = _chats(tree), _constraints(tree, limits)
    places: list[Place] = []
    for parent, number in tree["places"]:
        number = integer("a fork's number", number, 0)
        places.append(new_root() if parent is None else _at(places, parent).child(number))
    branches = []
    for entry in tree["branches"]:
        tokens, path = _cut(_at(runs, entry["run"]), entry["length"]), bytes.fromhex(entry["path"])
        limits.check_length(tokens.length)
        integer("a seed path's length", len(path), _PATH_BYTES, _PATH_BYTES)
        constraint = None if entry["constraint"] is None else _at(constraints, entry["constraint"])
        state = BranchState(
            tokens,
            path,
            integer("prompt_length", entry["prompt_length"], 0, tokens.length),
            _at(chats, entry["chat"]),
            flag("finished", entry["finished"]),
            constraint and constraint.at(tokens),
        )
        forks = integer("forks", entry["forks"], 0, 2**62)
        branches.append(SavedBranch(state, _at(places, entry["place"]), forks))
    if len({branch.place for branch in branches}) < len(branches):
        raise ValueError("two of its branches have one place in their tree")
    return branches


def _plain(value: Any) -> Any:
    """A chat's tools may be functions, of which its template sees only the schemas."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # A call, as the OpenAI client returns it.
        return value.model_dump()
    if not callable(value):
        raise TypeError(f"a branch's chat holds a {type(value).__name__}, which cannot be saved")
    return get_json_schema(value)


def _at(items: list[T], index: object) -> T:
    return items[integer("an index", index, 0, len(items) - 1)]


def _cut(run: Tokens, length: object) -> Tokens:
    return run.cut(integer("a length", length, run.start + 1, run.length))


def _runs(entries: list[Any], ids: list[int], logprobs: Any) -> list[Tokens]:
    runs, at, drawn_at = list[Tokens](), 0, 0
    for entry in entries:
        parent = (
            None if entry["parent"] is None else _cut(_at(runs, entry["parent"]), entry["start"])
        )
        most = min(len(ids) - at, len(logprobs) - drawn_at) if entry["drawn"] else len(ids) - at
        count, drawn = integer("a run's tokens", entry["count"], 1, most), None
        if entry["drawn"]:
            drawn, drawn_at = logprobs[drawn_at : drawn_at + count].tolist(), drawn_at + count
        salt, lora = entry["salt"] and str(entry["salt"]), optional_lora(entry.get("lora"))
        runs.append(Tokens(ids[at : at + count], parent, drawn, salt, lora))
        at += count
    return runs


def _chats(tree: Any) -> list[Chat]:
    turns: list[Turn] = []
    for entry in tree["turns"]:
        start, stop = (integer(name, entry[name], 0) for name in ("start", "stop"))
        before = None if entry["before"] is None else _at(turns, entry["before"])
        turns.append(Turn.after(before, start, stop, tuple(map(dict, entry["messages"]))))
    options = list(map(dict, tree["options"]))
    return [
        Chat(
            _at(options, entry["options"]),
            None if entry["last"] is None else _at(turns, entry["last"]),
            optional("torn_from", entry["torn_from"], 0),
        )
        for entry in tree["chats"]
    ]


def _migrate_from_v1(tree: Any) -> None:
    """There a chat held its options and its turns, and each turn all the messages so far."""
    tree["options"], tree["turns"] = [], []
    for run in tree["runs"]:
        run["salt"] = None
    for chat in tree["chats"]:
        last, known = None, 0
        for turn in chat.pop("turns"):
            tree["turns"].append(turn | {"before": last, "messages": turn["history"][known:]})
            last, known = len(tree["turns"]) - 1, len(turn["history"])
        tree["options"].append(chat["options"])
        chat |= {"options": len(tree["options"]) - 1, "last": last}


def _constraints(tree: Any, limits: Limits) -> list[Constraint]:
    grammars = [StructuredOutputsParams(**one) for one in tree["shapes"]]
    constraints: list[Constraint] = []
    for entry in tree["constraints"]:
        grammar = None if entry["shape"] is None else _at(grammars, entry["shape"])
        earlier = None if entry["earlier"] is None else _at(constraints, entry["earlier"])
        first = limits.compiler.compile(grammar) if grammar else None
        start = integer("a constraint's start", entry["start"], 0)
        constraints.append(Constraint(grammar, start, first, earlier, first))
    return constraints
