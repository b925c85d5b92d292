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
from kvfork.text.replies.choice import parser_of
from kvfork.text.replies.events import Event, message_of
from kvfork.text.replies.format import ReplyFormat, Stage
from kvfork.text.tokenizer import Message, Tokenizer
from kvfork.text.tokens import Tokens
from kvfork.text.tools import Json, ToolUse

_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation's tokens, and how to read what follows them."""

    tokenizer: Tokenizer
    tokens: Tokens
    form: ReplyFormat
    stage: Stage  # Where the reply begins.
    use: ToolUse
    skip_special_tokens: bool = True
    # Its caller wants the text and not the message, so a stop string counts wherever it stands.
    stops_anywhere: bool = False
    # A branch's tokens may end within the reply: these last ones, with this text and its markers.
    said_tokens: int = 0
    said: str = ""
    nonce: str = ""  # Sets its calls' ids apart from those of the same prompt's other replies.

    @cached_property
    def hidden_markers(self) -> dict[int, str]:
        """Those that a sample's text leaves out."""
        special = self.tokenizer.special_tokens if self.skip_special_tokens else {}
        return {special[marker]: marker for marker in self.form.tokens if marker in special}

    @cached_property
    def digest(self) -> str:
        before = self.tokens.ids(0, self.tokens.length - self.said_tokens)
        return hashlib.sha256(str(before.tolist()).encode()).hexdigest()

    def message(self, output: Output) -> Json:
        return message_of(Reader(self).read(output))

    def message_of(self, tokens: list[int]) -> Json:
        """Of a whole reply that is known only by its tokens."""
        text = continue_text(self.tokenizer, self.tokens, tokens)
        unknown: Json = {"token_logprobs": [], "top_logprobs": [], "finish_reason": "stop"}
        return self.message(Output(index=0, text=text, token_ids=tokens, **unknown))


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, Any], use: ToolUse
) -> ChatPrompt:
    text, form, begun = tokenizer.render(messages, options), tokenizer.reply_format(options), None
    if use.tools:
        form.check(use.tools)
    if options.get("continue_final_message"):
        begun = adapted(for_template(messages[-1:], form)[0], form)["content"]
    tokens = Tokens(tokenizer.encode_rendered(text))
    return ChatPrompt(tokenizer, tokens, form, form.stage(text, begun), use)


class Reader:
    def __init__(self, prompt: ChatPrompt) -> None:
        self._sample = 0
        self._said = prompt.said
        self._prompt = prompt
        self._parser = parser_of(prompt.form, prompt.use, prompt.stage, self._identify)
        self._detokenizer = (
            Detokenizer(prompt.tokenizer, prompt.tokens) if prompt.hidden_markers else None
        )
        self._decoded = self._read = 0  # Characters. Text that may start a stop string lags.
        self._markers: deque[tuple[int, str]] = deque()

    def read(self, new: Output | Delta) -> list[Event]:
        """In the reply's order. None has an empty text."""
        reason, text, self._said = new.finish_reason, self._said + self._marked(new), ""
        self._sample = new.index
        return self._parser.push(text, ended=bool(reason), cut_off=reason != "stop")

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

    def _identify(self, number: int, name: str) -> str:
        """Not random, so that a seed gives the same message again."""
        prompt = self._prompt
        source = json.dumps([prompt.digest + prompt.nonce, self._sample, number, name])
        return hashlib.sha256(source.encode()).hexdigest()[:_ID_LENGTH]
