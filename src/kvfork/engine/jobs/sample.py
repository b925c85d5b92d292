"""n samples of one prompt."""

from dataclasses import replace
from statistics import fmean

from kvfork.engine.job import Action, Count, Emit, Fork, Job, Release, Run
from kvfork.engine.limits import Limits
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import BlockUsage, Footprint
from kvfork.outputs import Result
from kvfork.params import SamplingParams, samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.draw import Draw, Pick
from kvfork.sampling.sample import Sample
from kvfork.text.tokens import Tokens


class SampleJob(Job):
    """One sequence computes the prompt, draws every sample's first token, and forks."""

    def __init__(
        self,
        limits: Limits,
        prompt: list[int],
        params: SamplingParams,
        numbering: seeds.Numbering,
        *,
        stream: bool = False,
    ) -> None:
        self.width = samples_drawn(params)
        self.cached_tokens = 0  # Of the prompt, found in the prefix cache.
        room = limits.room(len(prompt), params.max_tokens, params.min_tokens)
        self._rules = limits.rules(params, room)
        self._prompt = prompt
        self._path = seeds.root_path(prompt)
        self._numbers = numbering.take(self._path, params.seed, self.width)
        self._stream = stream
        self._usage = BlockUsage(len(prompt))
        self._footprints: list[Footprint] = []
        self._samples: list[Sample] = []
        self._live: dict[TokenSequence, Sample] = {}  # Empty until the fork.

    @property
    def begun(self) -> bool:
        """Its first tokens are drawn."""
        return bool(self._live or self.done)

    @property
    def tokens_drawn(self) -> int:
        """By all samples, also those that `best_of` leaves out."""
        return sum(len(sample.tokens) for sample in self._samples)

    def start(self) -> list[Action]:
        return [Run(TokenSequence(Tokens(self._prompt)))]

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        if self._live:
            return [self._live[sequence].draw(rows[0])]
        self._samples = [
            Sample(self._rules, sequence.base, seeds.follow(self._path, "child", number), index)
            for index, number in enumerate(self._numbers)
        ]
        return [sample.draw(rows[0]) for sample in self._samples]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        if self._live:
            sequence.push(picks[0][0])
            return self._record(sequence, picks[0])
        self.cached_tokens = min(sequence.hit_tokens, len(self._prompt))
        family = sequence.split([token for token, _, _ in picks])
        self._live = dict(zip(family, self._samples, strict=True))
        actions: list[Action] = [Fork(sequence, family[1:])]
        for member, pick in zip(family, picks, strict=True):
            actions += self._record(member, pick)
        return actions

    def result(self) -> Result:
        outputs, n = [sample.output() for sample in self._samples], self._rules.params.n
        if self._rules.params.best_of is not None:
            outputs.sort(key=lambda output: -fmean(output.token_logprobs))
            outputs = [replace(output, index=index) for index, output in enumerate(outputs[:n])]
        memory = self._usage.memory(self._footprints)
        return Result(prompt_token_ids=self._prompt, outputs=outputs, memory=memory)

    def _record(self, sequence: TokenSequence, pick: Pick) -> list[Action]:
        sample = self._live[sequence]
        sample.accept(pick)
        actions: list[Action] = [Emit(sample.delta())] if self._stream else []
        if sample.finish_reason:
            self._footprints.append(Footprint(self._usage))
            actions += Count(sequence, self._footprints[-1]), Release(sequence)
            self.done = len(self._live) == 1
            del self._live[sequence]
        return actions
