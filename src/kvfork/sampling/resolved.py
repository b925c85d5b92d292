"""A request's parameters, as they apply to one model."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kvfork.params import SamplingParams, VllmParams
from kvfork.sampling.metadata import Measure, SamplingMetadata
from kvfork.structured.masks import Mask, mask_of
from kvfork.structured.matcher import GrammarError, Matcher
from kvfork.text.stops import StopStrings
from kvfork.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ResolvedParams:
    """All prompts and samples that have the same `params` share one."""

    params: SamplingParams
    tokenizer: Tokenizer
    stop_tokens: frozenset[int]
    stop_reasons: dict[int, str | int]  # Of those that the caller asked for.
    stop_mask: Mask
    stop_strings: StopStrings
    metadata: SamplingMetadata  # What the samples' have in common.
    penalised: bool
    prediction: "array[int]"

    @property
    def routes_from(self) -> int | None:
        params = self.params
        return params.routed_experts_prompt_start if params.return_routed_experts else None

    def mask(self, matcher: Matcher, sampled: int) -> Mask:
        """What may follow in a grammar, after so many tokens."""
        may_stop = matcher.accepting and sampled >= self.params.min_tokens
        mask = matcher.mask | self.stop_mask if may_stop else matcher.mask
        if (allowed := self.metadata.allowed) is not None and not (mask := mask & allowed).any():
            raise GrammarError(
                "the grammar can go on with none of allowed_token_ids"
                if sampled
                else "allowed_token_ids has no token that the grammar can begin with"
            )
        return mask


def resolve(
    params: SamplingParams,
    tokenizer: Tokenizer,
    stop_tokens: Iterable[int],
    stop_reasons: dict[int, str | int],
    allowed: Mask | None,
    prediction: Iterable[int] = (),
) -> ResolvedParams:
    """`allowed` are the tokens that the model may sample at all."""
    stop_mask, bias = mask_of(stops := frozenset(stop_tokens), tokenizer.vocab), None
    if params.allowed_token_ids is not None:
        listed = mask_of(params.allowed_token_ids, tokenizer.vocab)
        allowed = listed if allowed is None else listed & allowed
    if params.logit_bias:
        bias = np.zeros(32 * len(stop_mask), np.float32)
        bias[list(params.logit_bias)] = list(params.logit_bias.values())
    metadata = SamplingMetadata(
        temperature=params.temperature,
        top_k=params.top_k if params.top_k < tokenizer.vocab else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        min_p_first=isinstance(params, VllmParams),
        top_logprobs=min(params.top_logprobs, tokenizer.vocab),
        raw=params.logprobs_mode != "sampling",
        measures=Measure.SAMPLING_LOGPROB * (params.logprobs_mode == "both")
        | Measure.ENTROPY * params.return_entropy
        | Measure.CONFIDENCE * (params.min_confidence is not None),
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        bias=bias,
        allowed=allowed,
        unbanned=~stop_mask if params.min_tokens else None,
    )
    return ResolvedParams(
        params, tokenizer, stops, stop_reasons, stop_mask, StopStrings(params.stop), metadata,
        metadata.penalised, array("i", prediction),
    )  # fmt: skip
