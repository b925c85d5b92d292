"""Beam search on fork and free, with the rules and the scores of transformers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import merge
from operator import itemgetter
from typing import Literal

from kvfork.engine.job import Action, Fork, Job, Pause, RecordUsage, Release, Run, Start
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.usage import BlockUsage, Footprint
from kvfork.outputs import Output, Result
from kvfork.params import BeamSearchParams
from kvfork.sampling.metadata import SampledToken, SamplingMetadata
from kvfork.structured.masks import flags_of, mask_of
from kvfork.structured.matcher import GrammarError, Matcher
from kvfork.text.incremental import continue_text, past_the_start

# If each beam listed enough tokens to fill the width, a round would cost the width squared. So the
# k-th best lists this many, plus `_SPREAD` widths over k; and it runs again if that was too few.
_LEAST_LISTED, _SPREAD = 32, 4


@dataclass(frozen=True, slots=True, eq=False)
class _Beam:
    parent: "_Beam | None" = None
    token: int = 0
    logprob: float = 0.0
    total: float = 0.0
    length: int = 0
    ends: Literal["stop token", "grammar"] | None = None

    def plus(self, token: int, logprob: float) -> "_Beam":
        return _Beam(self, token, logprob, self.total + logprob, self.length + 1)


@dataclass(slots=True)
class _Offer:
    """What a beam could go on with."""

    beam: _Beam
    listed: int
    footprint: Footprint
    matcher: Matcher | None
    top: dict[int, float] = field(default_factory=dict)


_Survivor = tuple[TokenSequence, _Beam, Matcher | None]
_Candidate = tuple[float, TokenSequence, int, int]  # Its cost, beam, place in `top`, and token.


class BeamJob(Job):
    """A beam pauses once it has its logits, so the beams need not fit the pool together."""

    def __init__(self, limits: Limits, prompt: TokenPrompt, params: BeamSearchParams) -> None:
        limits.need_logits()
        self._prompt = prompt.scoped(params.cache_salt, params.lora)
        ids = prompt.tokens.ids().tolist()
        super().__init__(params.beam_width)
        self._chat, grammar = limits.for_reply(prompt.chat, params)
        limits.check_length(len(ids), params.max_tokens)
        self._token_ids = ids
        self._params = params
        self._tokenizer = limits.tokenizer
        self._stop_tokens = limits.stop_tokens(params)
        self._grammar = prompt.matcher_for(params) or grammar
        self._stop_mask = mask_of(self._stop_tokens, limits.tokenizer.vocab)
        self._allowed = limits.unsuppressed
        # Enough to fill the width from one beam alone, even if every stop token comes first.
        self._enough = min(self.width + len(self._stop_tokens), limits.tokenizer.vocab)
        self._usage = BlockUsage(len(ids))
        self._offers: dict[TokenSequence, _Offer] = {}  # The best beam first.
        self._awaited = 0
        self._adopted: Result | None = None
        self._finished: list[tuple[_Beam, Footprint]] = []

    def start(self) -> list[Action]:
        sequence = TokenSequence(self._prompt.tokens)
        self._begin_round([(sequence, _Beam(), self._grammar)])
        return [self._prompt.run(sequence)]

    def metadata(self, sequence: TokenSequence, rows: int) -> list[SamplingMetadata]:
        offer = self._offers[sequence]
        listing = SamplingMetadata(top_logprobs=offer.listed, token=0)
        mask = self._allowed
        if matcher := offer.matcher:
            constrained = matcher.mask | self._stop_mask if matcher.accepting else matcher.mask
            mask = constrained if mask is None else constrained & mask
        if mask is None:
            return [listing]
        # The best tokens under the mask, and then the raw logprob of any one: see `accept`.
        token = int(flags_of(mask, self._tokenizer.vocab).argmax())
        return [
            listing._replace(raw=False, allowed=mask, token=token),
            SamplingMetadata(token=token),
        ]

    def accept(self, sequence: TokenSequence, tokens: list[SampledToken]) -> list[Action]:
        offer = self._offers[sequence]
        offer.top, self._awaited = tokens[0][2], self._awaited - 1
        if len(tokens) > 1:  # Scores are the model's own, or a forced token would cost nothing.
            shift = tokens[1][1] - tokens[0][1]
            offer.top = {token: logprob + shift for token, logprob in offer.top.items()}
        actions: list[Action] = [
            RecordUsage(sequence, sequence.length, offer.footprint),
            Pause(sequence),
        ]
        return actions if self._awaited else actions + self._end_round()

    def starts(self) -> list[Start]:
        return [self._prompt.start]

    def adopt(self, members: Sequence[int], report: Result) -> None:
        self._adopted = report

    def result(self) -> Result:
        return self._adopted or self.report()

    def report(self) -> Result:
        outputs = [self._output(index, beam) for index, (beam, _) in enumerate(self._finished)]
        if self._chat:
            outputs = [replace(output, message=self._chat.message(output)) for output in outputs]
        memory = self._usage.memory((one for _, one in self._finished), self._usage.copies)
        return Result(prompt_token_ids=self._token_ids, outputs=outputs, memory=memory)

    def _begin_round(self, beams: list[_Survivor]) -> None:
        self._offers, self._awaited = {}, len(beams)
        for rank, (sequence, beam, matcher) in enumerate(beams, 1):
            listed = min(self._enough, _LEAST_LISTED + _SPREAD * self._enough // rank)
            self._offers[sequence] = _Offer(beam, listed, Footprint(self._usage), matcher)

    def _end_round(self) -> list[Action]:
        survivors, finished, exhausted = self._select()
        if exhausted:
            self._awaited = len(exhausted)
            for sequence in exhausted:
                self._offers[sequence].listed = self._enough
            return [Run(sequence) for sequence in exhausted]
        self._finished += finished
        self._finished.sort(key=lambda entry: -self._score(entry[0]))
        del self._finished[self.width :]
        self.done = not (survivors and self._may_improve(survivors[0][1]))
        return [] if self.done else self._advance(survivors)

    def _select(
        self,
    ) -> tuple[list[_Survivor], list[tuple[_Beam, Footprint]], list[TokenSequence]]:
        """The best that go on; those that end within the width; and beams that listed too few."""
        survivors, finished, exhausted = [], [], []
        candidates = merge(*map(self._candidates, self._offers), key=itemgetter(0))
        for rank, (_, sequence, place, token) in enumerate(candidates):
            offer = self._offers[sequence]
            beam, matcher = self._grow(offer, token, offer.top[token])
            last = beam.length == self._params.max_tokens
            if not last and not beam.ends:
                survivors.append((sequence, beam, matcher))
            elif rank < self.width:
                finished.append((beam, offer.footprint))
            if len(finished if last else survivors) == self.width:
                break
            if place + 1 == offer.listed < self._enough:
                exhausted.append(sequence)
        return survivors, finished, exhausted

    def _grow(self, offer: _Offer, token: int, logprob: float) -> tuple[_Beam, Matcher | None]:
        beam, matcher = offer.beam.plus(token, logprob), offer.matcher
        if token in self._stop_tokens and (not matcher or matcher.accepting):
            return replace(beam, ends="stop token"), None
        if matcher and not (matcher := matcher.after(token)):
            raise GrammarError(f"the grammar is too complex to follow: it refused token {token}")
        return replace(beam, ends="grammar") if matcher and matcher.complete else beam, matcher

    def _candidates(self, sequence: TokenSequence) -> Iterator[_Candidate]:
        offer = self._offers[sequence]
        for place, (token, logprob) in enumerate(offer.top.items()):
            yield -(offer.beam.total + logprob), sequence, place, token

    def _score(self, beam: _Beam) -> float:
        return float(beam.total / beam.length**self._params.length_penalty)

    def _may_improve(self, best: _Beam) -> bool:
        if len(self._finished) < self.width:
            return True
        worst = self._finished[-1][0]
        return not self._params.early_stopping and self._score(best) > self._score(worst)

    def _advance(self, survivors: list[_Survivor]) -> list[Action]:
        tokens = defaultdict(list)
        for parent, beam, _ in survivors:
            tokens[parent].append(beam.token)
        actions: list[Action] = [Release(one) for one in self._offers if one not in tokens]
        families = {}
        for parent, some in tokens.items():
            family = parent.split(some)
            actions += Run(parent), Fork(parent, family[1:])
            families[parent] = iter(family)
        self._begin_round(
            [(next(families[one]), beam, matcher) for one, beam, matcher in survivors]
        )
        return actions

    def _output(self, index: int, last: _Beam) -> Output:
        path, beam = [], last
        while beam.parent:
            path.append(beam)
            beam = beam.parent
        tokens, stopped = [one.token for one in path[::-1]], last.ends == "stop token"
        before = (
            past_the_start(self._tokenizer, self._token_ids) if self._grammar else self._token_ids
        )
        return Output(
            index=index,
            text=continue_text(self._tokenizer, before, tokens[: -1 if stopped else None]),
            token_ids=tokens,
            token_logprobs=[one.logprob for one in path[::-1]],
            top_logprobs=[],
            token_versions=[self.version] * len(tokens),
            finish_reason="stop" if last.ends else "length",
            stop_reason=last.token
            if stopped and last.token in self._params.stop_token_ids
            else None,
            score=self._score(last),
        )
