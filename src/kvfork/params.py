"""How to draw: the parameters of sampling and of beam search."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvfork.core.checks import flag, integer, number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MAX_SAMPLES = 16_384
MAX_BEAM_WIDTH = 1024
MAX_TOP_LOGPROBS = 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """See docs/api.md for each field."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = field(default_factory=list)
    stop_token_ids: Sequence[int] = field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    top_logprobs: int = 0
    logprobs_mode: Literal["raw", "sampling"] = "raw"

    def __post_init__(self) -> None:
        if self.logprobs_mode not in ("raw", "sampling"):
            raise ValueError(
                f'logprobs_mode must be "raw" or "sampling", not {self.logprobs_mode!r}'
            )
        n = integer("n", self.n, 1, MAX_SAMPLES)
        max_tokens = _optional("max_tokens", self.max_tokens, 1)
        best_of = _optional("best_of", self.best_of, 1, MAX_SAMPLES)
        min_tokens = integer("min_tokens", self.min_tokens, 0)
        if best_of and best_of < n:
            raise ValueError(f"best_of is {best_of}, but must be at least n, which is {n}")
        if max_tokens and min_tokens > max_tokens:
            raise ValueError(f"min_tokens is {min_tokens}, but max_tokens is only {max_tokens}")
        vars(self).update(
            n=n,
            best_of=best_of,
            temperature=number("temperature", self.temperature, 0, 1e6),
            top_k=integer("top_k", self.top_k, 0),
            top_p=number("top_p", self.top_p, high=1, above=0),
            min_p=number("min_p", self.min_p, 0, 1),
            seed=_optional("seed", self.seed),
            max_tokens=max_tokens,
            stop=_stop_strings(self.stop),
            stop_token_ids=_token_ids(self.stop_token_ids),
            include_stop_str_in_output=flag(
                "include_stop_str_in_output", self.include_stop_str_in_output
            ),
            ignore_eos=flag("ignore_eos", self.ignore_eos),
            min_tokens=min_tokens,
            repetition_penalty=number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            presence_penalty=number("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=number("frequency_penalty", self.frequency_penalty, -2, 2),
            logit_bias=_biases(self.logit_bias),
            top_logprobs=integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
        )


@dataclass(frozen=True, kw_only=True)
class BeamSearchParams:
    """See docs/api.md for each field."""

    beam_width: int = 4
    max_tokens: int = 32
    length_penalty: float = 1.0
    early_stopping: bool = False
    stop_token_ids: Sequence[int] = field(default_factory=list)
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            beam_width=integer("beam_width", self.beam_width, 1, MAX_BEAM_WIDTH),
            max_tokens=integer("max_tokens", self.max_tokens, 1),
            length_penalty=number("length_penalty", self.length_penalty, -20, 20),
            early_stopping=flag("early_stopping", self.early_stopping),
            stop_token_ids=_token_ids(self.stop_token_ids),
            ignore_eos=flag("ignore_eos", self.ignore_eos),
        )


def samples_drawn(params: SamplingParams) -> int:
    """For one prompt: those that are returned, and those that `best_of` leaves out."""
    return params.best_of or params.n


def _optional(
    name: str, value: object, low: int | None = None, high: int | None = None
) -> int | None:
    return None if value is None else integer(name, value, low, high)


def _listed(name: str, value: object) -> list[object]:
    if value is not None and not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {value!r}")
    return [] if value is None else list(value)


def _token_ids(value: object) -> list[int]:
    return [integer("stop_token_ids", token, 0) for token in _listed("stop_token_ids", value)]


def _stop_strings(value: object) -> list[object]:
    strings = _listed("stop", [value] if isinstance(value, str) else value)
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop must hold strings, not {string!r}")
        if not string:
            raise ValueError("stop must not hold an empty string")
    return strings


def _biases(value: object) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not {value!r}")
    return {
        integer("a token id in logit_bias", token, 0): number("logit_bias", bias, -1e9, 1e9)
        for token, bias in value.items()
    }
