"""One prompt's completion, as it grows by turns."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from kvfork.compat.trl.correction import Precision
from kvfork.params import SamplingParams


class Turn(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


@dataclass(eq=False)
class Episode:
    prompt: list[int]
    completion: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)  # 1 for a token that the model drew.

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion

    def add_turn(self, turn: Turn) -> None:
        self.completion += turn.tokens
        self.logprobs += turn.logprobs
        self.mask += [1] * len(turn.tokens)

    def supply(self, tokens: list[int]) -> None:
        """Add tokens that are not trained on."""
        self.completion += tokens
        self.logprobs += [0.0] * len(tokens)
        self.mask += [0] * len(tokens)

    def drop_supplied(self) -> None:
        """Those that no drawn token follows."""
        while not self.mask[-1]:
            del self.completion[-1], self.logprobs[-1], self.mask[-1]

    def rescore(self, logprobs: list[float]) -> None:
        self.logprobs = [p if drawn else 0.0 for p, drawn in zip(logprobs, self.mask, strict=True)]

    def leave_out(self, max_length: int, eos: int) -> None:
        """For a prompt that leaves no room. The trainer still needs a token, and runs its model."""
        logging.getLogger("kvfork").warning(
            "A prompt of %d tokens leaves no room in a context of %d, so it is not trained on.",
            len(self.prompt), max_length,
        )  # fmt: skip
        self.prompt = self.prompt[1 - max_length :]
        self.supply([eos])


class Sampler(Protocol):
    """An engine that has the trainer's present weights, for the length of one rollout."""

    max_length: int
    precision: Precision
    logprobs_modes: Sequence[str]  # That it can report, the preferred first.

    def draw(self, wanted: Mapping[Episode, SamplingParams]) -> dict[Episode, Turn]:
        """A turn for each. Episodes of earlier calls that are not among them have ended."""

    def score(self, episodes: list[Episode]) -> list[list[float]]:
        """The logprobs of each completion, at the trainer's temperature."""

    def close(self) -> None: ...


def take_turn(
    sampler: Sampler, episodes: list[Episode], params: SamplingParams, budget: int | None = None
) -> dict[Episode, Turn]:
    """Grow those that have room, in the context and in the `budget` of a whole completion."""
    wanted: dict[Episode, SamplingParams] = {}
    by_room: dict[int, SamplingParams] = {}  # The engine checks shared parameters only once.
    for episode in episodes:
        room = sampler.max_length - len(episode.prompt) - len(episode.completion)
        room = min(room, params.max_tokens or room)
        if budget is not None:
            room = min(room, budget - len(episode.completion))
        if room > 0:
            if room not in by_room:
                least = min(room, params.min_tokens)
                by_room[room] = replace(params, max_tokens=room, min_tokens=least)
            wanted[episode] = by_room[room]
    turns = sampler.draw(wanted) if wanted else {}
    for episode, turn in turns.items():
        episode.add_turn(turn)
    return turns


def alike(episodes: Iterable[Episode]) -> dict[tuple[int, ...], list[Episode]]:
    """Grouped by their tokens."""
    groups: dict[tuple[int, ...], list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(tuple(episode.tokens), []).append(episode)
    return groups
