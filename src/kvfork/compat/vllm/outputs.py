"""Results in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # From 1, for the likeliest token.
    decoded_token: str | None = None


Position = dict[int, Logprob]  # The token that is there, and then the likeliest ones.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Position] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: Any = None
    routed_experts: Any = field(default=None, compare=False)  # An array: token x layer x chosen.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Position | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: Any = None
    num_cached_tokens: None = None


@dataclass
class BeamSearchSequence:
    """Its tokens and its text begin with the prompt's."""

    tokens: list[int]
    logprobs: list[Position]
    cum_logprob: float
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
