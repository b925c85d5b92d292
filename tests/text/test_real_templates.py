"""On the families' own chat templates, which TRL's package has."""

from copy import copy
from importlib.util import find_spec
from pathlib import Path

import pytest
from formats import HI, TOOLS, VOCAB, functions, tokenizer_of

from kvfork.text.reader import chat_prompt
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
ARGUMENTS = {"city": 'São "Paulo"\n75001', "days": 2}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
# A template's family, what ends its turns, and whether it thinks.
TEMPLATES = {
    "qwen2_5": ("qwen3", ["<|im_end|>"], False),
    "qwen3": ("qwen3", ["<|im_end|>"], True),
    "qwen3_5_think": ("qwen3.5", ["<|im_end|>"], True),
    "qwen3_5_nothink": ("qwen3.5", ["<|im_end|>"], False),
    "llama3_1": ("llama3", ["<|eot_id|>"], False),
    "llama3_2": ("llama3", ["<|eot_id|>"], False),
    "gemma4_v10": ("gemma4", ["<turn|>", "<|tool_response>"], True),
    "gptoss": ("gpt-oss", ["<|return|>", "<|call|>"], True),
}


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_message_that_is_sent_back_renders_the_same(name, calls):
    family, ends, thinks = TEMPLATES[name]
    hf = copy(tokenizer_of(family))
    hf.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    tokenizer, options = Tokenizer(hf, VOCAB), {"tools": TOOLS, "enable_thinking": thinks}
    said = {"role": "assistant", "content": "" if calls else "It rains."}
    said |= {"tool_calls": [CALL]} if calls else {}
    said |= {"reasoning_content": "Let me see."} if thinks else {}

    def rendered(message):
        return tokenizer.render([*HI, message], options | {"add_generation_prompt": False})

    start, whole = tokenizer.render(HI, options), rendered(said)
    assert whole.startswith(start)
    reply = whole.removeprefix(start)
    reply = reply[: max(map(reply.rfind, ends))]
    prompt = chat_prompt(tokenizer, HI, options, tool_use(TOOLS))
    message = prompt.message_of(tokenizer.encode(reply, start=False))
    assert message["content"] == said["content"]
    assert message.get("reasoning_content") == said.get("reasoning_content")
    assert functions(message) == [("weather", ARGUMENTS)] * calls
    assert rendered(message) == whole
