"""The grammar of a chat's whole reply: its reasoning, and then its calls or the user's grammar."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeVar

from kvfork.params import StructuredOutputsParams
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.replies.lark import Lark, Spelling
from kvfork.text.replies.schemas import arguments_schema
from kvfork.text.tools import Tool, ToolUse

MAX_FREE_TOOLS = 32  # Each takes several compilations to find.

Compiled = TypeVar("Compiled")


def compile_reply(
    form: ReplyFormat,
    stage: Stage,
    use: ToolUse,
    grammar: StructuredOutputsParams | None,
    spelling: Spelling,
    compile_: Callable[[StructuredOutputsParams], Compiled],
) -> Compiled:
    """A tool that nobody asked to enforce is free, unless its whole schema can be."""
    write = partial(reply_grammar, form, stage, use, grammar, spelling)
    with suppress(ValueError):
        return compile_(write())

    def attempt(tools: Sequence[Tool]) -> None:
        some = replace(use, tools={tool.name: tool for tool in tools})
        compile_(reply_grammar(form, stage, some, None, spelling))

    held = [tool for tool in use.tools.values() if _is_held(tool, use)]
    for tool, error in _failures(held, attempt):
        raise ValueError(f"tools: {tool.name}: {error}")
    others = [tool for tool in use.tools.values() if not _is_held(tool, use)]
    failing = islice(_failures(others, attempt), MAX_FREE_TOOLS)
    with suppress(ValueError):
        return compile_(write(free={tool.name for tool, _ in failing}))
    return compile_(write(free={tool.name for tool in others}))  # Together they are past a limit.


def _is_held(tool: Tool, use: ToolUse) -> bool:
    return use.required or tool.strict


def _failures(
    tools: Sequence[Tool], attempt: Callable[[Sequence[Tool]], None]
) -> Iterator[tuple[Tool, ValueError]]:
    """By halves, since there may be many more tools than the compiler keeps grammars."""
    try:
        if tools:
            attempt(tools)
    except ValueError as error:
        if len(tools) == 1:
            yield tools[0], error
        else:
            yield from _failures(tools[: len(tools) // 2], attempt)
            yield from _failures(tools[len(tools) // 2 :], attempt)


def reply_grammar(
    form: ReplyFormat,
    stage: Stage,
    use: ToolUse,
    grammar: StructuredOutputsParams | None,
    spelling: Spelling,
    *,
    free: Collection[str] = (),
) -> StructuredOutputsParams:
    """The tools named in `free` take any arguments."""
    if grammar and not use.tools and (stage == "answer" or grammar.within):
        return grammar
    lark, answer = Lark(spelling), "@shape" if grammar and not use.required else None
    calls = []
    for tool in use.tools.values():
        schema = {"type": "object"} if tool.name in free else arguments_schema(tool)
        lark.whole = not _is_held(tool, use)
        calls.append(form.call_rule(lark, tool.name, schema))
    call = lark.either(calls) if calls else None
    text = lark.grammar(form.reply_rule(lark, stage, use, call, answer))
    if grammar and answer:
        return replace(grammar, within=text)
    return StructuredOutputsParams(grammar=text)
