"""Samples of one prompt, drawn in rounds until their vote is decided."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Self

from kvfork.engine.job import Action, Defer, Lend, Merged, Pause, Run
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.grading.voting import Answering, Counts
from kvfork.outputs import Output, Result, Vote
from kvfork.sampling import seeds
from kvfork.sampling.ballot import Ballot
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.sample import Sample

AHEAD = 64  # Samples that draw ahead of their round. Each costs the sampler a call a token.


class VoteJob(SampleJob):
    """The prompt's sequence samples all first tokens, and then stays paused for others to fork.

    Samples of later rounds *draw ahead*, from the logits of any that run and have their tokens.
    Where they part, their sequence is paused until their round. So no prefix is computed twice.

    Samples vote in the order of their numbers, so it does not matter which of them ends first.
    """

    divisible = False

    def __init__(
        self,
        limits: Limits,
        prompt: TokenPrompt,
        resolved: ResolvedParams,
        numbering: seeds.Numbering,
        answering: Answering,
        confidence: float,
    ) -> None:
        if resolved.params.best_of is not None:
            raise ValueError("best_of does not go with a vote, in which every sample counts")
        super().__init__(limits, prompt, resolved, numbering)
        self._answering, self._quick = answering, answering.quick
        self._read: Callable[[Output], tuple[Hashable | None, float]] | None = None
        self._numbered: dict[Hashable, int] = {}  # Its answers, as a part knows them.
        self._vote: Vote | None = None  # A part's.
        self._ballot = Ballot.of(answering, resolved.params.n, confidence)
        self.width = self._ballot.next_round()
        # A user's processors are not run for samples that may never be read.
        self._ahead = AHEAD if limits.merge and not resolved.params.logits_processors else 0
        self._root: TokenSequence
        self._started = 0  # Samples whose round has come.
        self._left_root = 0  # Those, and the ones that draw ahead.
        self._paused: dict[TokenSequence, list[Sample]] = {}
        self._outputs: list[Output] = []
        self._counting = False  # The ballot and the outputs are another thread's meanwhile.
        self._interrupted = False  # So no further round begins.

    def interrupt(self) -> list[Action]:
        self._interrupted = True
        if not self._forked:
            self._started = len(self._numbers)
        return super().interrupt()

    def result(self) -> Result:
        return self._vote.result if self._vote else self._result(self._outputs)

    def vote(self) -> Vote:
        return self._vote or self._ballot.vote(self._answering, self._outputs, self.result())

    def part(self, members: Sequence[int], lend: Lend) -> Self:
        """A user's answers may be of any type, so they stay here and numbers stand for them."""
        part = super().part(members, lend)
        if not self._quick:
            read, numbered = self._answering.reader(), dict[Hashable, int]()

            def numbering(output: Output) -> tuple[int | None, float]:
                answer, weight = read(output)
                number = None if answer is None else numbered.setdefault(answer, len(numbered))
                return number, weight

            self._numbered, part._numbered, part._read = numbered, {}, lend(numbering)
            part._answering = replace(self._answering, answer=None, comparison=None, weight=None)
        return part

    def report(self) -> Vote:
        return self.vote()

    def adopt(self, members: Sequence[int], report: Vote) -> None:
        answers, counts = list(self._numbered), report.counts
        if answers:
            counts = Counts({answers[number]: votes for number, votes in counts.items()})  # type: ignore[call-overload]
            counts.cut_off = report.cut_off
        result = replace(report.result, prompt_token_ids=self._token_ids)
        self._vote = replace(report, answer=next(iter(counts), None), counts=counts, result=result)

    def _split(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        if self._forked:
            return super()._split(sequence, samples)
        self._forked, self._root = True, sequence
        return [Pause(sequence)]

    def _spared(self, samples: list[Sample]) -> int:
        return sum(one.index < self._started for one in samples) - 1

    def _assign(self, sequence: TokenSequence, samples: list[Sample]) -> None:
        if samples[0].index < self._started:
            super()._assign(sequence, samples)
        else:
            self._paused[sequence] = samples

    def _assign_sequences(
        self,
        sequence: TokenSequence,
        ended: list[Sample],
        groups: list[list[Sample]],
        *,
        stay: bool = False,
    ) -> list[Action]:
        before = len(self._paused)
        actions = super()._assign_sequences(sequence, ended, groups, stay=stay)
        return actions + [Pause(one) for one in list(self._paused)[before:]]

    def _after_event(self) -> list[Action]:
        actions: list[Action] = []
        while not self._counting:
            unread = range(self._ballot.cast, self._started)
            ended = list(takewhile(self._footprints.__contains__, unread))
            self.done = self._ballot.closed or (self._interrupted and not ended)
            if self.done or (self._samples_on and not ended):
                break
            if not ended:
                actions += self._start_round()
            elif self._quick:
                self._count_votes(ended)
            else:
                self._counting = True
                actions.append(Defer(partial(self._count_votes, ended), self._counted))
        return actions

    def _start_round(self) -> list[Action]:
        first, self._started = self._started, self._started + self._ballot.next_round()
        drawn_ahead = self._samples[first : min(self._started, self._left_root)]
        actions: list[Action] = [Merged(sum(len(one.tokens) - 1 for one in drawn_ahead))]
        for sequence, samples in list(self._paused.items()):
            if samples[0].index < self._started:
                self._assign(sequence, self._paused.pop(sequence))
                actions.append(Run(sequence))
        if self._started > self._left_root:
            samples = self._samples[self._left_root : self._started + self._ahead]
            self._left_root += len(samples)
            actions += self._assign_sequences(self._root, *self._grouped(samples), stay=True)
        return actions

    def _count_votes(self, ended: list[int]) -> None:
        self._read = self._read or self._answering.reader()
        for index in takewhile(lambda _: not self._ballot.closed, ended):
            self._outputs.append(output := self._output(self._samples[index]))
            self._ballot.add(*self._read(output))

    def _counted(self, _: None) -> list[Action]:
        self._counting = False
        return self._after_event()
