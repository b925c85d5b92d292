"""A request's parameters, as they apply to one model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kvfork.params import SamplingParams, VllmParams
from kvfork.structured.matcher import Cursor, ShapeError
from kvfork.structured.masks import Mask, mask_of
from kvfork.sampling.metadata import SamplingMetadata
from kvfork.text.tokenizer import Codec
from kvfork.text.stops import StopStrings


@dataclass(frozen=True)
class Rules:
    """All prompts and samples that have the same `params` share one."""

    params: SamplingParams
    codec: Codec
    stop_tokens: frozenset[int]
    stop_reasons: dict[int, str | int]  # Of those that the caller asked for.
    stop_mask: Mask
    stop_strings: StopStrings
    metadata: SamplingMetadata  # What the samples' have in common.

    def mask(self, cursor: Cursor, sampled: int) -> Mask:
        """What may follow in a shape, after so many tokens."""
        may_stop = cursor.accepting and sampled >= self.params.min_tokens
        mask = cursor.mask | self.stop_mask if may_stop else cursor.mask
        if (allowed := self.metadata.allowed) is not None and not (mask := mask & allowed).any():
            raise ShapeError(
                "the shape can go on with none of allowed_token_ids"
                if sampled
                else "allowed_token_ids has no token that the shape can begin with"
            )
        return mask


def resolve(
    params: SamplingParams,
    codec: Codec,
    stop_tokens: Iterable[int],
    stop_reasons: dict[int, str | int],
    allowed: Mask | None,
) -> Rules:
    """`allowed` are the tokens that the model may sample at all."""
    stop_mask, bias = mask_of(stops := frozenset(stop_tokens), codec.vocab), None
    if params.allowed_token_ids is not None:
        listed = mask_of(params.allowed_token_ids, codec.vocab)
        allowed = listed if allowed is None else listed & allowed
    if params.logit_bias:
        bias = np.zeros(32 * len(stop_mask), np.float32)
        bias[list(params.logit_bias)] = list(params.logit_bias.values())
    metadata = SamplingMetadata(
        temperature=params.temperature,
        top_k=params.top_k if params.top_k < codec.vocab else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        min_p_first=isinstance(params, VllmParams),
        top_logprobs=min(params.top_logprobs, codec.vocab),
        raw=params.logprobs_mode == "raw",
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        bias=bias,
        allowed=allowed,
        unbanned=~stop_mask if params.min_tokens else None,
    )
    return Rules(params, codec, stops, stop_reasons, stop_mask, StopStrings(params.stop), metadata)
