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
    ((Hermes.call.open,), Hermes),
    ((mistral.ARGS,), mistral.Mistral),
    ((mistral.THOUGHT.open,), mistral.Mistral),
    ((mistral.Mistral.call.open,), mistral.MistralList),
    ((Lfm.call.open,), Lfm),
    (("<|tool_list_start|>",), Lfm),
    (("List of tools: [", "<|im_start|>"), Lfm),
    ((Olmo.call.open, "<functions>", "environment"), Olmo),
    ((deepseek.CALLS.open, deepseek.FENCE.open), deepseek.DeepSeek),
    (("<|start_header_id|>", "[func_name1("), LlamaPythonic),
    ((Functools.call.open,), Functools),
    (("<|tool|>", "<|/tool|>"), Phi),
)
_TOOL_MARKER = re.compile(
    r"""<(?i:[^<>\s'"{}]{0,40}?(?:tool|function))[^<>\s'"{}]{0,40}>?"""
    r"|\[[A-Z_]{0,40}?(?:TOOL|FUNCTION)[A-Z_]{0,40}\]"
)
_READS_TOOLS = re.compile(r"\b(?:tools|tool_calls)\b")


class Unknown(Hermes):
    """Its reasoning can be read, but its calls would pass for content."""

    def check(self, names: Iterable[str]) -> None:
        markers = ", ".join([*dict.fromkeys(_TOOL_MARKER.findall(self.template))][:4])
        raise ValueError(
            f"tools: the chat template has a notation for calls that kvfork cannot read "
            f'({markers}): set tool_choice to "none", or use another template'
        )


@lru_cache(16)
def format_of(template: str) -> ReplyFormat:
    for texts, kind in _KNOWN:
        if all(text in template for text in texts):
            return kind(template)
    if _READS_TOOLS.search(template) and _TOOL_MARKER.search(template):
        return Unknown(template)
    if "<|start_header_id|>" in template and "tool_calls" in template:
        return Llama(template)
    return Hermes(template)


def parser_of(form: ReplyFormat, use: ToolUse, stage: Stage, identify: Identify) -> Parser:
    return (HarmonyParser if isinstance(form, Harmony) else TagParser)(form, use, stage, identify)
