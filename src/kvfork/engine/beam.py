"""Beam search on fork and free, with the rules and the scores of transformers."""

from dataclasses import dataclass

from kvfork.engine.census import Census
from kvfork.engine.loop import Engine, Job, TokenSequence
from kvfork.engine.rules import Limits
from kvfork.outputs import Output, Result
from kvfork.params import BeamSearchParams
from kvfork.sampling.draw import Draw, Pick
from kvfork.text.incremental import continue_text


@dataclass(frozen=True)
class _Beam:
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    total: float = 0.0

    def plus(self, token: int, logprob: float) -> "_Beam":
        return _Beam((*self.tokens, token), (*self.logprobs, logprob), self.total + logprob)


class BeamSearch(Job):
    """A beam idles once it has its logits, so the beams need not fit the pool together."""

    def __init__(
        self, engine: Engine, prompt: list[int], params: BeamSearchParams, limits: Limits
    ) -> None:
        super().__init__(engine)
        limits.check_length(len(prompt), params.max_tokens)
        self._prompt = prompt
        self._params = params
        self._codec = limits.codec
        self._stop_tokens = limits.stop_tokens(params)
        self._census = Census(engine.scheduler, len(prompt))
        self._beams: dict[TokenSequence, _Beam] = {}
        # What each beam that has run this round could go on with, and its blocks.
        self._offers: dict[TokenSequence, tuple[list[tuple[int, float]], list[int]]] = {}
        self._finished: list[tuple[_Beam, list[int]]] = []

    def start(self) -> None:
        sequence = self.engine.create(self._prompt, self)
        self._beams[sequence] = _Beam()
        self.engine.submit(sequence, self)

    def draws(self, sequence: TokenSequence, rows: range) -> list[Draw]:
        # Enough to fill the width from this beam alone, even if every stop token comes first.
        wanted = self._params.beam_width + len(self._stop_tokens)
        return [Draw(rows[0], top_logprobs=wanted, token=0)]

    def accept(self, sequence: TokenSequence, picks: list[Pick]) -> None:
        self._offers[sequence] = picks[0][2], self._census.snapshot(sequence)
        self._census.copies += sequence.cow_copies
        sequence.cow_copies = 0
        self.engine.pause(sequence)
        if len(self._offers) < len(self._beams):
            return
        survivors = self._select()
        self._offers = {}
        if survivors and self._may_improve(survivors[0][1]):
            self._advance(survivors)
        else:
            self.cancel()
            for _, blocks in self._finished:
                self._census.add(blocks)
            self.done = True

    def result(self) -> Result:
        outputs = [self._output(index, beam) for index, (beam, _) in enumerate(self._finished)]
        return Result(prompt_token_ids=self._prompt, outputs=outputs, memory=self._census.memory())

    def _score(self, beam: _Beam) -> float:
        return float(beam.total / len(beam.tokens) ** self._params.length_penalty)

    def _select(self) -> list[tuple[TokenSequence, _Beam]]:
        """Finish the candidates that end within the best `beam_width`; return the best others."""
        width, survivors = self._params.beam_width, []
        candidates = [
            (beam.total + logprob, sequence, token, logprob)
            for sequence, beam in self._beams.items()
            for token, logprob in self._offers[sequence][0]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        for rank, (_, sequence, token, logprob) in enumerate(candidates):
            parent = self._beams[sequence]
            if token not in self._stop_tokens and len(parent.tokens) + 1 < self._params.max_tokens:
                survivors.append((sequence, parent.plus(token, logprob)))
                if len(survivors) == width:
                    break
            elif rank < width:
                self._finished.append((parent.plus(token, logprob), self._offers[sequence][1]))
        self._finished.sort(key=lambda entry: -self._score(entry[0]))
        del self._finished[width:]
        return survivors

    def _may_improve(self, best: _Beam) -> bool:
        if len(self._finished) < self._params.beam_width:
            return True
        worst = self._finished[-1][0]
        return not self._params.early_stopping and self._score(best) > self._score(worst)

    def _advance(self, survivors: list[tuple[TokenSequence, _Beam]]) -> None:
        engine, parents = self.engine, dict.fromkeys(parent for parent, _ in survivors)
        for sequence in [s for s in self._beams if s not in parents]:
            engine.release(sequence)
        for parent in parents:
            parent.extend([0])  # A fork may differ in its last token, which each child sets.
        beams: dict[TokenSequence, _Beam] = {}
        for parent, beam in survivors:
            child = engine.fork(parent, 1, self)[0] if parent in beams else parent
            beams[child] = beam
        self._beams = beams
        for sequence, beam in beams.items():
            sequence.tokens[-1] = beam.tokens[-1]
            engine.submit(sequence, self)

    def _output(self, index: int, beam: _Beam) -> Output:
        last = beam.tokens[-1]
        stopped = last in self._stop_tokens
        return Output(
            index=index,
            text=continue_text(self._codec, self._prompt, beam.tokens[: -1 if stopped else None]),
            token_ids=list(beam.tokens),
            token_logprobs=list(beam.logprobs),
            top_logprobs=[],
            finish_reason="stop" if stopped else "length",
            stop_reason=last if last in self._params.stop_token_ids else None,
            score=self._score(beam),
        )
