"""One branch growing by one continuation."""

from kvfork.engine.loop import Engine, Job, TokenSequence
from kvfork.engine.sample import Sample
from kvfork.sampling.draw import Draw, Pick


class Extension(Job):
    def __init__(self, engine: Engine, sequence: TokenSequence, sample: Sample) -> None:
        super().__init__(engine)
        self.sample = sample
        self.done = sample.finish_reason is not None
        self._sequence = sequence
        self._length = sequence.length

    def start(self) -> None:
        if not self.done:
            self.engine.submit(self._sequence, self)

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        return [self.sample.draw(sequence, rows[0])]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        sequence.extend([picks[0][0]])
        self.sample.accept(picks[0])
        if self.sample.finish_reason:
            self.engine.pause(sequence)
            self.done = True

    def cancel(self) -> None:
        """Leave the branch as it was."""
        self.engine.pause(self._sequence)
        self.engine.rewind(self._sequence, self._length)
