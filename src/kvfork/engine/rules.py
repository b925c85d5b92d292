"""A request's parameters, checked against one model and one pool."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvfork.engine.loop import TokenSequence
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.sampling.draw import Edits
from kvfork.text.codec import Codec


@dataclass(frozen=True)
class Limits:
    codec: Codec
    eos_token_ids: frozenset[int]
    context: int
    slots: int

    def check_length(self, tokens: int, new: int = 0) -> None:
        for size, where in ((self.context, "the model's context"), (self.slots, "the pool")):
            if tokens + new > size:
                parts = f" ({tokens} given and {new} new)" if new else ""
                raise ValueError(f"needs {tokens + new} tokens{parts}, but {where} holds {size}")

    def room(self, tokens: int, max_tokens: int | None, min_tokens: int = 0) -> int:
        """How many tokens may follow a prompt."""
        self.check_length(tokens, max_tokens or max(1, min_tokens))
        return max_tokens or min(self.context, self.slots) - tokens

    def stop_tokens(self, params: SamplingParams | BeamSearchParams) -> frozenset[int]:
        self._check_ids("stop_token_ids", params.stop_token_ids)
        eos = () if params.ignore_eos else (t for t in self.eos_token_ids if t < self.codec.vocab)
        return frozenset([*params.stop_token_ids, *eos])

    def rules(self, params: SamplingParams, max_tokens: int) -> "Rules":
        self._check_ids("logit_bias", params.logit_bias or ())
        if params.stop and self.codec.tokenizer is None:
            raise ValueError("stop strings need a tokenizer")
        # Special tokens have no text, so a stop string that spells one stops on its id.
        special = self.codec.special_tokens
        reasons: dict[int, str | int] = {special[s]: s for s in params.stop if s in special}
        reasons |= {token: token for token in params.stop_token_ids}
        stop_tokens = self.stop_tokens(params).union(reasons)
        if params.min_tokens and len(stop_tokens) == self.codec.vocab:
            raise ValueError("min_tokens cannot hold when every token is a stop token")
        return Rules(params, self.codec, max_tokens, stop_tokens, reasons)

    def _check_ids(self, name: str, tokens: Iterable[int]) -> None:
        try:
            self.codec.check(list(tokens))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


@dataclass(frozen=True)
class Rules:
    params: SamplingParams
    codec: Codec
    max_tokens: int
    stop_tokens: frozenset[int]
    stop_reasons: dict[int, str | int]  # Of those that the caller asked for.

    @cached_property
    def settings(self) -> tuple[float, int, float, float, int, bool]:
        """The fields that all its draws have in common."""
        params, raw = self.params, self.params.logprobs_mode == "raw"
        top_k = min(params.top_k, self.codec.vocab)
        return params.temperature, top_k, params.top_p, params.min_p, params.top_logprobs, raw

    def edits(self, sequence: TokenSequence, drawn: list[int]) -> Edits | None:
        """The repetition penalty counts the prompt too; the other two only what was `drawn`."""
        params = self.params
        bias = params.logit_bias or {}
        repeated = sequence.tokens if params.repetition_penalty != 1 else []
        counted = drawn if params.presence_penalty or params.frequency_penalty else []
        banned = list(self.stop_tokens) if len(drawn) < params.min_tokens else []
        if not (bias or repeated or counted or banned):
            return None
        groups = [np.array(group, np.int32) for group in (list(bias), repeated, counted, banned)]
        tokens, places = np.unique(np.concatenate(groups), return_inverse=True)
        at = np.split(places, np.cumsum([len(group) for group in groups[:-1]]))
        counts = np.bincount(at[2], minlength=len(tokens))
        values = np.zeros((3, len(tokens)), np.float32)
        values[0, at[0]] = list(bias.values())
        values[1] = 1
        values[1, at[1]] = params.repetition_penalty
        values[2] = -params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        values[2, at[3]] = -np.inf
        return Edits(tokens, values)
