"""An `LLM` stepped by a caller whose work arrives over time: the server, or a batch job.

Only this module reaches into the private members of `LLM`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kvfork.engine.request import Request
from kvfork.engine.scoring import Scoring
from kvfork.llm import LLM
from kvfork.params import SamplingParams
from kvfork.text.codec import Message, Prompt


class Driver:
    """Any thread may encode and make jobs. One thread starts them, and steps `engine`."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.engine = llm._engine
        self.codec = llm._codec
        self._limits = llm._limits
        self.max_length = min(self._limits.context, self._limits.slots)
        pieces = () if llm.tokenizer is None else llm.tokenizer.get_vocab()
        self._longest_piece = max(map(len, pieces), default=1 << 20)

    def encode(self, prompt: Prompt) -> list[int]:
        self._check_text(prompt)
        return self.codec.encode(prompt, start=True)

    def encode_chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]:
        for message in messages:
            self._check_text(message.get("content") if isinstance(message, Mapping) else None)
        return self.codec.encode_chat(messages, options)

    def check_length(self, tokens: int, new: int) -> None:
        self._limits.check_length(tokens, new)

    def request(
        self, prompt: list[int], params: SamplingParams, first: int = 0, *, stream: bool = False
    ) -> Request:
        """`first` is the number of its first sample, on which the draws of a seed depend."""
        return self.llm._request(prompt, params, first, stream=stream)

    def scoring(self, prompt: list[int], top_logprobs: int) -> Scoring:
        """A job for the logprob of every token of a prompt but the first."""
        return Scoring(self.engine, prompt[:1], prompt[1:], top_logprobs=top_logprobs)

    def _check_text(self, text: object) -> None:
        # Megabytes of text take seconds and gigabytes to tokenise, only to be refused.
        if isinstance(text, str) and len(text) > self.max_length * self._longest_piece:
            raise ValueError(
                f"a text of {len(text)} characters does not fit in {self.max_length} tokens"
            )
