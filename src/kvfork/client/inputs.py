"""Arguments that are one thing or a list of things, with errors that say which was wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from kvfork.text.tokenizer import Tokenizer, is_conversation

T = TypeVar("T")


def each(noun: str, function: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """`map`, with the index of the item in its error."""
    results = []
    for index, arguments in enumerate(zip(*columns, strict=True)):
        try:
            results.append(function(*arguments))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{noun} {index}: {error}") from None
    return results


def one_each(params: Any, count: int, kind: type[T]) -> list[T]:
    if not isinstance(params, list | tuple):
        params = [kind() if params is None else params] * count
    if len(params) != count:
        raise ValueError(f"got {len(params)} params for {count} inputs: give one, or one each")
    for one in params:
        if not isinstance(one, kind):
            raise TypeError(f"params must be {kind.__name__}, not {type(one).__name__}")
    return list(params)


def has_grammars(params: object) -> bool:
    listed = params if isinstance(params, list | tuple) else [params]
    return any(getattr(one, "structured_outputs", None) for one in listed)


def chat_options(
    tools: Sequence[Any] | None, extra: Mapping[str, Any] | None, continues: bool = False
) -> dict[str, Any]:
    options = {**(extra or {}), **({} if tools is None else {"tools": tools})}
    return options | ({"continue_final_message": True} if continues else {})


def conversations(given: Any) -> Sequence[Any]:
    batch = [given] if is_conversation(given) else given
    if not isinstance(batch, list | tuple):
        raise TypeError(f"a conversation is a list of messages, not {type(batch).__name__}")
    return batch


def encode_continuations(tokenizer: Tokenizer, given: Any) -> list[list[int]]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"continuations must be a list, not {type(given).__name__}")
    return each("continuation", lambda one: tokenizer.encode(one, start=False), given)
