"""A model's format is known by its chat template, which fine-tuning may have changed."""

from kvfork.text.replies.calls import Identify
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.replies.gemma import Gemma
from kvfork.text.replies.harmony import CHANNEL, Harmony
from kvfork.text.replies.harmony_parser import HarmonyParser
from kvfork.text.replies.hermes import Hermes
from kvfork.text.replies.llama import Llama
from kvfork.text.replies.parser import Parser
from kvfork.text.replies.qwen_xml import QwenXml
from kvfork.text.replies.tag_parser import TagParser
from kvfork.text.tools import ToolUse


def format_of(template: str) -> ReplyFormat:
    if CHANNEL in template:
        return Harmony(template)
    if Gemma.call.open in template:
        return Gemma(template)
    if Hermes.call.open in template:
        return QwenXml(template) if "<parameter=" in template else Hermes(template)
    if "<|start_header_id|>" in template and "tool_calls" in template:
        return Llama(template)
    return Hermes(template)


def parser_of(form: ReplyFormat, use: ToolUse, stage: Stage, identify: Identify) -> Parser:
    return (HarmonyParser if isinstance(form, Harmony) else TagParser)(form, use, stage, identify)
