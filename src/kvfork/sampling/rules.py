"""A request's parameters, as they apply to one model."""

from dataclasses import dataclass
from functools import cached_property

from kvfork.params import SamplingParams, VllmParams
from kvfork.sampling.cursor import Cursor, ShapeError
from kvfork.sampling.masks import Mask, mask_of
from kvfork.text.codec import Codec
from kvfork.text.stops import StopStrings


@dataclass(frozen=True)
class Rules:
    params: SamplingParams
    codec: Codec
    max_tokens: int
    stop_tokens: frozenset[int]
    stop_reasons: dict[int, str | int]  # Of those that the caller asked for.
    shape: Cursor | None = None  # The beginning of `params.structured_outputs`.
    unsuppressed: Mask | None = None  # The tokens that the model may draw at all.

    @cached_property
    def allowed(self) -> Mask | None:
        if (tokens := self.params.allowed_token_ids) is None:
            return self.unsuppressed
        mask = mask_of(tokens, self.codec.vocab)
        return mask if self.unsuppressed is None else mask & self.unsuppressed

    def mask(self, cursor: Cursor, drawn: int) -> Mask | None:
        """What may follow in a shape, after so many tokens. None if nothing may."""
        may_stop = cursor.accepting and drawn >= self.params.min_tokens
        mask = cursor.mask | self.stop_mask if may_stop else cursor.mask
        if self.allowed is None:
            return mask
        return mask if (mask := mask & self.allowed).any() else None

    def check_start(self, cursor: Cursor | None) -> None:
        if (cursor := cursor or self.shape) and self.mask(cursor, 0) is None:
            raise ShapeError("allowed_token_ids has no token that the shape can begin with")

    @cached_property
    def as_vllm(self) -> bool:
        return isinstance(self.params, VllmParams)

    @cached_property
    def stop_mask(self) -> Mask:
        return mask_of(self.stop_tokens, self.codec.vocab)

    @cached_property
    def settings(self) -> tuple[float, int, float, float, int, bool]:
        """The fields that all its draws have in common."""
        params, raw = self.params, self.params.logprobs_mode == "raw"
        top_k = min(params.top_k, self.codec.vocab)
        return params.temperature, top_k, params.top_p, params.min_p, params.top_logprobs, raw

    @cached_property
    def stop_strings(self) -> StopStrings:
        return StopStrings(self.params.stop)

    @cached_property
    def edits_logits(self) -> bool:
        params = self.params
        penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
        return bool(params.logit_bias or params.min_tokens or any(penalties))
