"""What the engine returns."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from kvfork.core.closed_form import Memory

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One continuation. Its tokens include those that stopped it; its text does not."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    score: float | None = None  # Of a beam.

    @property
    def cumulative_logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The continuations of one prompt."""

    prompt_token_ids: list[int]
    outputs: list[Output]
    memory: Memory

    def vote(self, pattern: str | re.Pattern[str]) -> Counter[str]:
        """Tally each output's last match of `pattern`, or of the match's first group.

        The commonest answer comes first. An output with no match has no vote.
        """
        regex, votes = compile_pattern(pattern), Counter[str]()
        for output in self.outputs:
            answers = [
                next((group for group in match.groups() if group is not None), match[0]).strip()
                for match in regex.finditer(output.text)
            ]
            votes.update([answer for answer in answers if answer][-1:])
        return Counter(dict(votes.most_common()))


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


def compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"vote pattern {pattern!r} is no regular expression: {error}") from None
