"""One sample whose cache outlasts its job."""

from collections.abc import Sequence

from kvfork.engine.job import Action, Fork, Keep, Return, Run, Start
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.outputs import Result
from kvfork.sampling import seeds
from kvfork.sampling.resolved import ResolvedParams
from kvfork.sampling.sample import Sample
from kvfork.text.tokens import Tokens


class KeptJob(SampleJob):
    """It draws what a `SampleJob` would. However it ends, its maker must free `sequence`."""

    def __init__(
        self,
        limits: Limits,
        prompt: TokenPrompt,
        resolved: ResolvedParams,
        numbering: seeds.Numbering,
        *,
        stream: bool = False,
    ) -> None:
        super().__init__(limits, prompt, resolved, numbering, stream=stream)
        assert self.width == 1
        self._merge = False  # Or else a sample that ends gives its sequence up.
        self.sequence = TokenSequence(self._prompt.tokens)
        self._after: Tokens | None = None

    @property
    def tokens(self) -> Tokens:
        """The prompt's and the sample's, once that has ended."""
        return self._after or self._prompt.tokens.plus(self._samples[0].tokens)

    def start(self) -> list[Action]:
        tokens, parent, sequence = self._prompt.tokens, self._prompt.parent, self.sequence
        sequence.rebase(tokens)  # In a worker, it has only those that its parent had.
        sequence.rewinds = True
        # A parent takes on the `base` of its forks, and this one is to stay as it is.
        if shared := parent.base.common(tokens) if parent else 0:
            sequence.base, sequence.tail = tokens.cut(shared), tokens.ids(shared).tolist()
        for sample in self._replayed() if self.sent else ():
            self._assign(sequence, [sample])
            for token in sample.tokens:
                sequence.push(token)
        return [Fork(parent, [sequence]), Keep([parent])] if parent and shared else [Run(sequence)]

    def adopt(self, members: Sequence[int], report: Result) -> None:
        super().adopt(members, report)
        self._after = self._prompt.tokens.plus(report.outputs[0].token_ids)

    def grown(self, members: Sequence[int]) -> list[Start]:
        return [Start(self._after, self.sequence)] if self._after else []

    def _end(self, sequence: TokenSequence, sample: Sample) -> list[Action]:
        self._after = self.tokens
        sequence.rebase(self._after)
        kept = [one for one in (self._prompt.parent, sequence) if one]
        return [self._count(sequence, sample), Return(sequence), Keep(kept)]
