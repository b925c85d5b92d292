"""A model's format is known by its chat template, which fine-tuning may have changed."""

from kvfork.text.replies.format import ReplyFormat
from kvfork.text.replies.gemma import Gemma
from kvfork.text.replies.harmony import CHANNEL, Harmony
from kvfork.text.replies.hermes import Hermes
from kvfork.text.replies.llama import Llama
from kvfork.text.replies.qwen_xml import QwenXml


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
