"""One sample of a chat, to the assistant's message."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfork.outputs import Delta, Output
from kvfork.text.incremental import Detokenizer, continue_text
from kvfork.text.messages import adapted, for_template
from kvfork.text.replies.format import ReplyFormat, Stage, ToolCall
from kvfork.text.replies.parser import parser_of
from kvfork.text.tokenizer import Message, Tokenizer
from kvfork.text.tools import Json, ToolUse

_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation's tokens, and how to read what follows them."""

    tokenizer: Tokenizer
    tokens: list[int]
    form: ReplyFormat
    stage: Stage
    use: ToolUse
    skip_special_tokens: bool = True

    @cached_property
    def hidden_markers(self) -> dict[int, str]:
        """Those that a sample's text leaves out."""
        special = self.tokenizer.special_tokens if self.skip_special_tokens else {}
        return {special[marker]: marker for marker in self.form.tokens if marker in special}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(str(self.tokens).encode()).hexdigest()

    def message(self, output: Output) -> Json:
        return {"role": "assistant", "content": ""} | Reader(self).read(output)

    def message_of(self, tokens: list[int]) -> Json:
        """Of a whole reply that is known only by its tokens."""
        text = continue_text(self.tokenizer, self.tokens, tokens)
        unknown: Json = {"token_logprobs": [], "top_logprobs": [], "finish_reason": "stop"}
        return self.message(Output(index=0, text=text, token_ids=tokens, **unknown))


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, Any], use: ToolUse
) -> ChatPrompt:
    text, form, begun = tokenizer.render(messages, options), tokenizer.reply_format(options), None
    if options.get("continue_final_message"):
        begun = adapted(for_template(messages[-1:], form)[0], form)["content"]
    return ChatPrompt(
        tokenizer, tokenizer.encode_rendered(text), form, form.stage(text, begun), use
    )


class Reader:
    def __init__(self, prompt: ChatPrompt) -> None:
        self.calls = 0
        self._prompt = prompt
        self._parser = parser_of(prompt.form, prompt.use, prompt.stage)
        self._detokenizer = (
            Detokenizer(prompt.tokenizer, prompt.tokens) if prompt.hidden_markers else None
        )
        self._decoded = self._read = 0  # Characters. Text that may start a stop string lags.
        self._markers: deque[tuple[int, str]] = deque()

    def read(self, new: Output | Delta) -> Json:
        """The fields of the message that have grown, with what they have gained."""
        reason = new.finish_reason
        parts = self._parser.push(self._marked(new), ended=bool(reason), cut_off=reason != "stop")
        calls = [self._call(call, new.index) for call in parts.calls]
        fields = {
            "content": parts.content,
            "reasoning_content": parts.reasoning,
            "tool_calls": calls,
        }
        return {name: value for name, value in fields.items() if value}

    def _marked(self, new: Output | Delta) -> str:
        """Its text, with the markers that are special tokens put back."""
        if not self._detokenizer:
            return new.text
        for token in new.token_ids:
            if marker := self._prompt.hidden_markers.get(token):
                self._markers.append((self._decoded, marker))
            self._decoded += len(self._detokenizer.push(token))
        pieces: list[str] = []
        start, at = self._read, 0
        self._read += len(new.text)
        while self._markers and self._markers[0][0] <= self._read:
            place, marker = self._markers.popleft()
            pieces += new.text[at : place - start], marker
            at = place - start
        return "".join([*pieces, new.text[at:]])

    def _call(self, call: ToolCall, sample: int) -> Json:
        """Its id is no random one, so that a seed gives the same message again."""
        self.calls += 1
        source = json.dumps([self._prompt.digest, sample, self.calls, *call])
        identifier = hashlib.sha256(source.encode()).hexdigest()[:_ID_LENGTH]
        return {"id": identifier, "type": "function", "function": call._asdict()}
