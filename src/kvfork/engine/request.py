"""n samples of one prompt."""

from collections import deque
from dataclasses import replace
from statistics import fmean

from kvfork.engine import seeds
from kvfork.engine.census import Census
from kvfork.engine.loop import Engine, Job, TokenSequence
from kvfork.engine.rules import Rules
from kvfork.engine.sample import Sample
from kvfork.outputs import Delta, Result
from kvfork.sampling.draw import Draw, Pick


class Request(Job):
    """One sequence computes the prompt, draws every sample's first token, and forks."""

    def __init__(
        self,
        engine: Engine,
        prompt: list[int],
        rules: Rules,
        first: int = 0,
        *,
        stream: bool = False,
    ) -> None:
        """`first` is the number of its first sample among those of equal prompts."""
        super().__init__(engine)
        self.deltas: deque[Delta] = deque()
        self.cached_tokens = 0  # Of the prompt, found in the prefix cache.
        self._prompt = prompt
        self._rules = rules
        self._numbers = range(first, first + (rules.params.best_of or rules.params.n))
        self._stream = stream
        self._census = Census(engine.scheduler, len(prompt))
        self._samples: list[Sample] = []
        self._live: dict[TokenSequence, Sample | None] = {}  # None until the fork.

    @property
    def begun(self) -> bool:
        """Its first tokens are drawn."""
        return bool(self._samples)

    @property
    def tokens_drawn(self) -> int:
        """By all samples, also those that `best_of` leaves out."""
        return sum(len(sample.tokens) for sample in self._samples)

    def start(self) -> None:
        leader = self.engine.create(self._prompt, self)
        self._live[leader] = None
        self.engine.submit(leader, self)

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        if sample := self._live[sequence]:
            return [sample.draw(sequence, rows[0])]
        root = seeds.root_path(self._prompt)
        self._samples = [
            Sample(self._rules, sequence, seeds.follow(root, "child", number), index)
            for index, number in enumerate(self._numbers)
        ]
        return [sample.draw(sequence, rows[0]) for sample in self._samples]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        sequence.extend([picks[0][0]])
        family = [sequence]
        if self._live[sequence] is None:
            self.cached_tokens = min(sequence.hit_tokens, len(self._prompt))
            family += self.engine.fork(sequence, len(picks) - 1, self)
            self._live = dict(zip(family, self._samples, strict=True))
        for member, pick in zip(family, picks, strict=True):
            sample = self._live[member]
            assert sample
            member.job, member.tokens[-1] = self, pick[0]
            sample.accept(pick)
            if self._stream:
                self.deltas.append(sample.delta())
            if sample.finish_reason:
                self._census.add(self._census.snapshot(member))
                self._census.copies += member.cow_copies
                self.engine.release(member)
                del self._live[member]
        self.done = not self._live

    def result(self) -> Result:
        outputs, n = [sample.output() for sample in self._samples], self._rules.params.n
        if self._rules.params.best_of is not None:
            outputs.sort(key=lambda output: -fmean(output.token_logprobs))
            outputs = [replace(output, index=index) for index, output in enumerate(outputs[:n])]
        return Result(prompt_token_ids=self._prompt, outputs=outputs, memory=self._census.memory())
