"""The grammar of a chat's whole reply: its reasoning, and then its calls or the user's grammar."""

from dataclasses import replace

from kvfork.params import StructuredOutputsParams
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.replies.lark import Lark, Spelling
from kvfork.text.replies.schemas import arguments_schema
from kvfork.text.tools import ToolUse


def reply_grammar(
    form: ReplyFormat,
    stage: Stage,
    use: ToolUse,
    grammar: StructuredOutputsParams | None,
    spelling: Spelling,
    *,
    loose: bool = False,
) -> StructuredOutputsParams:
    """If `loose`, a tool that need not be held to its schema takes any arguments."""
    if grammar and not use.tools and (stage == "answer" or grammar.within):
        return grammar
    lark, answer = Lark(spelling), "@shape" if grammar and not use.required else None
    calls = []
    for tool in use.tools.values():
        free = loose and not (use.required or tool.strict)
        calls.append(
            form.call_rule(lark, tool.name, {"type": "object"} if free else arguments_schema(tool))
        )
    call = lark.either(calls) if calls else None
    text = lark.grammar(form.reply_rule(lark, stage, use, call, answer))
    if grammar and answer:
        return replace(grammar, within=text)
    return StructuredOutputsParams(grammar=text)
