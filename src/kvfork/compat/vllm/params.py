"""vLLM's parameters and prompts. As there, a field may be changed after they are made."""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from typing import Any, NotRequired, Self, TypedDict, TypeVar

import kvfork
from kvfork.arguments.checks import integer, number
from kvfork.compat.vllm.arguments import SAMPLING_TUNING, pass_over
from kvfork.params import MAX_BIAS, LogitsProcessor, VllmParams

T = TypeVar("T", bound=type)

_GREEDY, _COLDEST = 1e-5, 1e-2  # vLLM raises a temperature between them to the second.
_ALL = 1 << 30  # More tokens than any vocabulary has.
_ALIKE = (
    "n", "best_of", "presence_penalty", "frequency_penalty", "repetition_penalty", "top_p",
    "min_p", "stop", "stop_token_ids", "ignore_eos", "max_tokens", "min_tokens",
    "skip_special_tokens", "include_stop_str_in_output", "allowed_token_ids", "logits_processors",
)  # fmt: skip


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


def _passing_over(tuning: Iterable[str] = ()) -> Callable[[T], T]:
    """Has a dataclass take the rest of vLLM's fields."""

    def change(kind: Any) -> Any:
        init, known = kind.__init__, inspect.signature(kind).parameters.keys()

        @wraps(init)
        def lenient(self: object, *args: Any, **kwargs: Any) -> None:
            others = {name: kwargs.pop(name) for name in kwargs.keys() - known}
            pass_over(kind.__name__, others, tuning, known)
            init(self, *args, **kwargs)

        kind.__init__ = lenient
        return kind

    return change


@_passing_over()
@dataclass(slots=True)
class StructuredOutputsParams:
    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        grammar_of(self)


@_passing_over(SAMPLING_TUNING)
@dataclass(slots=True)
class SamplingParams:
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # Of earlier releases of vLLM.
    best_of: int | None = None
    logits_processors: list[LogitsProcessor] | None = None
    truncate_prompt_tokens: int | None = None
    routed_experts_prompt_start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        own = own_params(self)
        self.stop, self.stop_token_ids = list(own.stop), list(own.stop_token_ids)

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        kept = (name for name in given if given[name] is not None or name == "max_tokens")
        return cls(**{name: given[name] for name in kept})

    def clone(self) -> Self:
        return replace(self, **{one.name: copy(getattr(self, one.name)) for one in fields(self)})


@_passing_over()
@dataclass(slots=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # Beams are ranked by the model's own logprobs at any.
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # Only vLLM's server reads it.
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True


def grammar_of(given: Any) -> kvfork.StructuredOutputsParams | None:
    if not isinstance(given, StructuredOutputsParams):
        own: kvfork.StructuredOutputsParams | None = given  # It is checked where it is used.
        return own
    return kvfork.StructuredOutputsParams(**{f.name: getattr(given, f.name) for f in fields(given)})


def listed(name: str, count: object) -> int | None:
    """How many of the likeliest tokens are asked for. -1 asks for all."""
    if count is None or isinstance(count, bool):
        return None if count is None else int(count)
    return _ALL if integer(name, count, -1) == -1 else integer(name, count)


def own_params(given: SamplingParams) -> kvfork.SamplingParams:
    temperature = number("temperature", given.temperature, 0)
    if 0 < temperature < _COLDEST:
        temperature = _COLDEST
    if temperature < _GREEDY and given.n != 1:
        raise ValueError(f"n must be 1 when using greedy sampling, got {given.n}")
    if given.stop and not given.detokenize:
        raise ValueError("stop strings need detokenize=True")
    if given.truncate_prompt_tokens is not None:
        integer("truncate_prompt_tokens", given.truncate_prompt_tokens, 1)
    listed("prompt_logprobs", given.prompt_logprobs)
    return VllmParams(
        **{name: getattr(given, name) for name in _ALIKE},
        temperature=temperature,
        top_k=max(0, integer("top_k", given.top_k, -1)),
        seed=None if given.seed == -1 else given.seed,
        top_logprobs=listed("logprobs", given.logprobs) or 0,
        logit_bias=given.logit_bias and _biases(given.logit_bias),
        structured_outputs=grammar_of(given.structured_outputs),
    )


def _biases(given: dict[int, float]) -> dict[int, float]:
    """No logit makes up for the largest finite bias, so that does what an infinite one does."""
    return {int(token): max(min(bias, MAX_BIAS), -MAX_BIAS) for token, bias in given.items()}
