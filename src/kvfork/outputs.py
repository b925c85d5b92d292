"""What the engine returns."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kvfork.arguments.checks import flag
from kvfork.arguments.names import Advising
from kvfork.scheduler.closed_form import Memory

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, kw_only=True)
class Output(Advising):
    """One continuation. Its tokens include those that stopped it; its text does not."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    score: float | None = None  # Of a beam.
    message: dict[str, Any] | None = None  # Of a chat: the text, read as the assistant's message.
    token_versions: list[int] = field(default_factory=list, compare=False)  # Of the weights.
    # Token x layer x chosen, for the prompt's tokens and its own but the last.
    routed_experts: list[list[list[int]]] | None = field(default=None, repr=False)

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass(frozen=True, kw_only=True)
class Result(Advising):
    """The continuations of one prompt."""

    prompt_token_ids: list[int]
    outputs: list[Output]
    memory: Memory

    def vote(self, pattern: str | re.Pattern[str], cut_off: bool = False) -> "Counts":
        """Tally each output's last match of `pattern`, or of the match's first group.

        The commonest answer comes first. An output with no match has no vote. Nor has one that was
        cut off, unless `cut_off`: the tally's own `cut_off` says how many those were.
        """
        return tally(self.outputs, pattern, cut_off)


class Counts(Counter[Any]):
    """`dataclasses.asdict` rebuilds a dict from its pairs, which a plain Counter would count."""

    cut_off = 0  # Samples that had no vote, since they were cut off.

    def __init__(self, counts: Any = None) -> None:
        super().__init__(dict(counts) if isinstance(counts, Iterator) else counts)

    def __repr__(self) -> str:
        return repr(Counter(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, (dict(self),), vars(self)


@dataclass(frozen=True, kw_only=True)
class Vote:
    """Of one prompt. With no answer in any sample, `answer` is None and `confidence` is 0."""

    answer: Any
    counts: Counter[Hashable]  # The commonest first.
    confidence: float  # That `answer` is likelier than the runner-up.
    result: Result  # The samples that were read.
    cut_off: int = 0  # Those of them that had no vote, since they were cut off.


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one sample has gained since its last delta. Only its last has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_versions: list[int] = field(default_factory=list, compare=False)
    routed_experts: list[list[list[int]]] | None = field(default=None, repr=False)  # In the last.


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The pool now, and counts since the engine started.

    Blocks are of positions, as if no window had given any back. Bytes are of every kind of cache.
    """

    blocks_total: int
    blocks_used: int
    blocks_cached: int
    peak_blocks_used: int
    cow_copies: int
    preemptions: int
    tokens_computed: int
    prefix_hit_tokens: int
    bytes_total: int = 0
    bytes_used: int = 0
    peak_bytes_used: int = 0
    states_used: int = 0
    peak_states_used: int = 0
    tokens_merged: int = 0
    steps: int = 0
    tokens_drafted: int = 0
    tokens_accepted: int = 0


@dataclass(frozen=True)
class Answering:
    """How an output votes."""

    answer: Callable[[Output], Hashable | None]
    is_pattern: bool  # Or else a user's function.
    whole_only: bool  # In a sample that was cut off, the last match is seldom its answer.

    @classmethod
    def of(cls, answer: object, cut_off: object = False) -> "Answering":
        """From a pattern as in `Result.vote`, or a function, which sees all but aborted outputs."""
        cut_off = flag("cut_off", cut_off)
        if isinstance(answer, str | re.Pattern):
            return cls(partial(last_match, compile_pattern(answer)), True, not cut_off)
        if not callable(answer):
            raise TypeError(f"answer must be a pattern or a function, not {type(answer).__name__}")
        return cls(answer, False, False)

    def passes_over(self, output: Output) -> bool:
        return output.finish_reason == "abort" or (
            self.whole_only and output.finish_reason != "stop"
        )

    def __call__(self, output: Output) -> Hashable | None:
        return None if self.passes_over(output) else self.answer(output)


def tally(outputs: list[Output], pattern: str | re.Pattern[str], cut_off: bool) -> Counts:
    answering = Answering.of(compile_pattern(pattern), cut_off)
    counts = Counts(dict(Counter(filter(None, map(answering, outputs))).most_common()))
    counts.cut_off = sum(map(answering.passes_over, outputs))
    return counts


def last_match(regex: re.Pattern[str], output: Output) -> str | None:
    answers = [
        next((group for group in match.groups() if group is not None), match[0]).strip()
        for match in regex.finditer(output.text)
    ]
    return next(filter(None, reversed(answers)), None)


def compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"vote pattern {pattern!r} is no regular expression: {error}") from None
