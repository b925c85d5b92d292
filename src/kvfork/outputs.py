"""What the engine returns."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from kvfork.arguments.names import Advising
from kvfork.grading.comparison import Compare
from kvfork.grading.voting import Answer, Answering, Counts, Weight
from kvfork.scheduler.closed_form import Memory

FinishReason = Literal["stop", "length", "abort", "pruned"]
# Of an output and a delta. Each is None unless it was asked for.
MEASURED_FIELDS = ("sampling_logprobs", "token_entropies", "confidence")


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
    sampling_logprobs: list[float] | None = None  # With `logprobs_mode="both"`.
    token_entropies: list[float] | None = None
    confidence: float | None = field(default=None, compare=False)  # Of its least sure window.

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass(frozen=True, kw_only=True)
class Result(Advising):
    """The continuations of one prompt."""

    prompt_token_ids: list[int]
    outputs: list[Output]
    memory: Memory

    def vote(
        self,
        pattern: Answer = None,
        cut_off: bool = False,
        *,
        compare: Compare | None = None,
        weight: Weight = None,
    ) -> Counts:
        """Tally each output's last match of `pattern`, or of the match's first group.

        The commonest answer comes first. An output with no match has no vote. Nor has one that was
        cut off, unless `cut_off`: the tally's own `cut_off` says how many those were.
        """
        return Answering.of(pattern, cut_off, compare, weight).tally(self.outputs)


@dataclass(frozen=True, kw_only=True)
class Vote:
    """Of one prompt. With no answer in any sample, `answer` is None and `confidence` is 0."""

    answer: Any
    counts: Counter[Hashable]  # The commonest first. With weights, their sums.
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
    sampling_logprobs: list[float] | None = None
    token_entropies: list[float] | None = None
    confidence: float | None = None  # So far.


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
