"""A model's format is known by its chat template, which fine-tuning may have changed."""

import re
from collections.abc import Iterable
from functools import lru_cache

from kvfork.text.replies import deepseek, mistral
from kvfork.text.replies.calls import Identify
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.replies.gemma import FunctionGemma, Gemma
from kvfork.text.replies.glm import Glm, GlmInLines
from kvfork.text.replies.harmony import CHANNEL, Harmony
from kvfork.text.replies.harmony_parser import HarmonyParser
from kvfork.text.replies.hermes import Hermes
from kvfork.text.replies.json_lists import Functools, Granite, Granite32, Granite33, Phi
from kvfork.text.replies.llama import Llama, LlamaPythonic
from kvfork.text.replies.parser import Parser
from kvfork.text.replies.pythonic import Lfm, Olmo
from kvfork.text.replies.qwen_xml import QwenXml
from kvfork.text.replies.tag_parser import TagParser
from kvfork.text.tools import ToolUse

_MARKER = re.compile(r"""<[^<>\s'"{}%=]{2,60}[> =]|\[[A-Z_]{3,60}\]""")
_OF_TOOLS = re.compile("tool|function", re.IGNORECASE)
_READS_TOOLS = re.compile(r"\b(?:tools|tool_calls)\b")
_LOOP_OVER_CALLS = re.compile(r"\bfor \w+ in [^%]{0,60}tool_calls(.{0,2000}?)endfor", re.DOTALL)


class Unknown(Hermes):
    """Its reasoning can be read, but its calls would pass for content."""

    def check(self, names: Iterable[str]) -> None:
        raise ValueError(
            f"tools: the chat template has a notation for calls that kvfork cannot read "
            f'({", ".join(_tool_markers(self.template)[:4])}): set tool_choice to "none", or use '
            f"another template"
        )


_GRANITE = ("<|start_of_role|>", Granite.call.open)
# The first whose texts are all in the template.
_KNOWN: tuple[tuple[tuple[str, ...], type[ReplyFormat]], ...] = (
    ((CHANNEL,), Harmony),
    ((Gemma.call.open,), Gemma),
    ((FunctionGemma.call.open,), FunctionGemma),
    ((Glm.call.open, "</arg_key><arg_value>"), Glm),
    ((Glm.call.open, Glm.key.open), GlmInLines),
    ((QwenXml.call.open, QwenXml.key.open), QwenXml),
    ((*_GRANITE, "<response>"), Granite33),
    ((*_GRANITE, "Here is my thought process"), Granite32),
    (_GRANITE, Granite),
    ((Hermes.call.open, "<invoke"), Unknown),
    ((Hermes.call.open,), Hermes),
    ((mistral.ARGS,), mistral.Mistral),
    ((mistral.THOUGHT.open,), mistral.Mistral),
    ((mistral.Mistral.call.open,), mistral.MistralList),
    ((Lfm.call.open,), Lfm),
    (("<|tool_list_start|>",), Lfm),
    (("List of tools: [", "<|im_start|>"), Lfm),
    ((Olmo.call.open, "<functions>", "environment"), Olmo),
    ((deepseek.CALLS.open, deepseek.FENCE.open), deepseek.DeepSeek),
    (("[func_name1(",), LlamaPythonic),
    ((Functools.call.open,), Functools),
    (("<|tool|>", "<|/tool|>"), Phi),
)


@lru_cache(16)
def format_of(template: str) -> ReplyFormat:
    for texts, kind in _KNOWN:
        if all(text in template for text in texts):
            return kind(template)
    if _tool_markers(template):
        return Unknown(template)
    if "<|start_header_id|>" in template and "tool_calls" in template:
        return Llama(template)
    return Hermes(template)


def parser_of(form: ReplyFormat, use: ToolUse, stage: Stage, identify: Identify) -> Parser:
    return (HarmonyParser if isinstance(form, Harmony) else TagParser)(form, use, stage, identify)


def _tool_markers(template: str) -> list[str]:
    """Those that are named so, and any that it writes for a call. None if it ignores tools."""
    if not _READS_TOOLS.search(template):
        return []
    named = filter(_OF_TOOLS.search, _MARKER.findall(template))
    written = _MARKER.findall("".join(_LOOP_OVER_CALLS.findall(template)))
    return list(dict.fromkeys(marker.strip() for marker in (*named, *written)))
