"""Samples of one prompt, drawn in rounds until their vote is decided."""

from kvfork.engine.job import Action, Pause
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.limits import Limits
from kvfork.engine.origin import Origin
from kvfork.engine.sequence import TokenSequence
from kvfork.outputs import Answering, Counts, Output, Result, Vote
from kvfork.params import SamplingParams
from kvfork.sampling import seeds
from kvfork.sampling.ballot import Ballot
from kvfork.sampling.draw import Pick
from kvfork.text.reader import ChatPrompt


class VoteJob(SampleJob):
    """The prompt's sequence draws all first tokens, and then stays paused for rounds to fork.

    Samples vote in the order of their numbers, so it does not matter which of them ends first.
    """

    def __init__(
        self,
        limits: Limits,
        prompt: list[int] | ChatPrompt | Origin,
        params: SamplingParams,
        numbering: seeds.Numbering,
        answer: Answering,
        confidence: float,
    ) -> None:
        if params.best_of is not None:
            raise ValueError("best_of does not go with a vote, in which every sample counts")
        super().__init__(limits, prompt, params, numbering)
        self._answer = answer
        self._ballot = Ballot(params.n, confidence)
        self.width = self._ballot.next_round()
        self._root: TokenSequence
        self._first_picks: list[Pick] = []
        self._started = 0
        self._outputs: list[Output] = []

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> list[Action]:
        if self.begun:
            actions = super().accept(sequence, picks)
        else:
            self.begun, self._root, self._first_picks = True, sequence, picks
            del self._live[sequence]
            actions = [Pause(sequence)]
        while not self._count_votes() and not self._live:
            actions += self._begin_round()
        return actions

    def result(self) -> Result:
        return self._result(self._outputs, len(self._outputs))

    def vote(self) -> Vote:
        counts = Counts(dict(self._ballot.counts.most_common()))
        confidence = float(self._ballot.confidence)
        answer = next(iter(counts), None)
        cut_off = counts.cut_off = sum(map(self._answer.passes_over, self._outputs))
        result = self.result()
        return Vote(
            answer=answer, counts=counts, confidence=confidence, result=result, cut_off=cut_off
        )

    def _count_votes(self) -> bool:
        """Of the next samples in order, as far as they have ended. True once it is decided."""
        ballot, self.done = self._ballot, False
        while not self.done and ballot.cast in self._footprints:
            self._outputs.append(output := self._output(self._samples[ballot.cast]))
            ballot.add(self._answer(output))
            self.done = ballot.closed
        return self.done

    def _begin_round(self) -> list[Action]:
        first, self._started = self._started, self._started + self._ballot.next_round()
        samples = self._samples[first : self._started]
        for sample in samples:
            sample.accept(self._first_picks[sample.index])
        return self._spread(self._root, samples, stay=True)
