"""Samples of one prompt, drawn in rounds until their vote is decided."""

from functools import partial
from itertools import count, takewhile

from kvfork.engine.job import Action, Defer, Pause
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.outputs import Answering, Counts, Output, Result, Vote
from kvfork.sampling import seeds
from kvfork.sampling.ballot import Ballot
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.sample import Sample


class VoteJob(SampleJob):
    """The prompt's sequence samples all first tokens, and then stays paused for rounds to fork.

    Samples vote in the order of their numbers, so it does not matter which of them ends first.
    """

    def __init__(
        self,
        limits: Limits,
        prompt: TokenPrompt,
        resolved: ResolvedParams,
        numbering: seeds.Numbering,
        answer: Answering,
        confidence: float,
    ) -> None:
        if resolved.params.best_of is not None:
            raise ValueError("best_of does not go with a vote, in which every sample counts")
        super().__init__(limits, prompt, resolved, numbering)
        self._answer = answer
        self._ballot = Ballot(resolved.params.n, confidence)
        self.width = self._ballot.next_round()
        self._root: TokenSequence
        self._started = 0
        self._outputs: list[Output] = []
        self._counting = False  # The ballot and the outputs are another thread's meanwhile.
        self._interrupted = False  # So no further round begins.

    def interrupt(self) -> list[Action]:
        self._interrupted = True
        return super().interrupt()

    def result(self) -> Result:
        return self._result(self._outputs, len(self._outputs))

    def vote(self) -> Vote:
        counts, confidence = (
            Counts(dict(self._ballot.counts.most_common())),
            self._ballot.confidence,
        )
        answer = next(iter(counts), None)
        cut_off = counts.cut_off = sum(map(self._answer.passes_over, self._outputs))
        result = self.result()
        return Vote(
            answer=answer, counts=counts, confidence=confidence, result=result, cut_off=cut_off
        )

    def _split(self, sequence: TokenSequence, samples: list[Sample]) -> list[Action]:
        if self._forked:
            return super()._split(sequence, samples)
        self._forked, self._root = True, sequence
        return [Pause(sequence)]

    def _after_event(self) -> list[Action]:
        actions: list[Action] = []
        while not self._counting:
            ended = list(takewhile(self._footprints.__contains__, count(self._ballot.cast)))
            self.done = self._ballot.closed or (self._interrupted and not ended)
            if self.done or (self._samples_on and not ended):
                break
            if not ended:
                first, self._started = self._started, self._started + self._ballot.next_round()
                samples = self._samples[first : self._started]
                actions += self._assign_sequences(self._root, *self._grouped(samples), stay=True)
            elif self._answer.is_pattern:
                self._count_votes(ended)
            else:
                self._counting = True
                actions.append(Defer(partial(self._count_votes, ended), self._counted))
        return actions

    def _count_votes(self, ended: list[int]) -> None:
        for index in takewhile(lambda _: not self._ballot.closed, ended):
            self._outputs.append(output := self._output(self._samples[index]))
            self._ballot.add(self._answer(output))

    def _counted(self, _: None) -> list[Action]:
        self._counting = False
        return self._after_event()
