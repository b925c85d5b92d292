"""One continuation being drawn: its tokens, its text, and when it stops."""

import math
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from kvfork.outputs import Delta, FinishReason, Output
from kvfork.params import VllmParams
from kvfork.sampling import seeds
from kvfork.sampling.confidence import Confidence
from kvfork.sampling.metadata import NOT_FINITE, Measures, SampledToken, SamplingMetadata
from kvfork.sampling.resolved import ResolvedParams
from kvfork.structured.masks import Mask, has, mask_of_prompt
from kvfork.structured.matcher import GrammarError, Matcher
from kvfork.text.incremental import Detokenizer, past_the_start
from kvfork.text.reply_stops import ReplyStopFinder, ReplyStops
from kvfork.text.stops import StopFinder
from kvfork.text.tokens import Tokens

# For each position, the experts that each layer chose. None where nobody asked.
Routes = list[list[list[int]] | None]


@dataclass(frozen=True)
class SampleGroup:
    """What the samples of one prompt have in common."""

    resolved: ResolvedParams
    before: Tokens
    max_tokens: int
    grammar: Matcher | None = None  # The beginning of `params.structured_outputs`.
    # A branch's. Its grammar outlasts a sample, and so may be stopped within.
    constraint: Matcher | None = None
    streamed: bool = False
    reply_stops: ReplyStops | None = None  # Where stop strings count only in a reply's content.
    # The indices of streamed samples that are wanted no more. The reader's thread adds to it.
    stopped: Container[int] = ()

    def __post_init__(self) -> None:
        if self.max_tokens and (matcher := self.constraint or self.grammar):
            self.resolved.mask(matcher, 0)
        if (start := self.resolved.params.routed_experts_prompt_start) > self.before.length:
            raise ValueError(
                f"routed_experts_prompt_start is {start}, past the prompt's {self.before.length}"
            )

    @cached_property
    def metadata(self) -> SamplingMetadata:
        resolved, metadata = self.resolved, self.resolved.metadata
        repeats = resolved.params.repetition_penalty != 1
        return metadata._replace(
            min_position=self.before.length + resolved.params.min_tokens,
            seen=mask_of_prompt(self.before, resolved.tokenizer.vocab) if repeats else None,
            # A grammar may need a stop token as text, so under one its mask leaves them out.
            unbanned=None if self.constraint or self.grammar else metadata.unbanned,
        )

    @cached_property
    def detokenizer(self) -> Detokenizer:
        """At the prompt's end. Each sample has a copy."""
        resolved, before = self.resolved, self.before
        context = (
            past_the_start(resolved.tokenizer, before)
            if self.constraint or self.grammar
            else before
        )
        return Detokenizer(resolved.tokenizer, context, resolved.params.skip_special_tokens)

    def stop_finder(self) -> StopFinder | ReplyStopFinder | None:
        """Each sample has its own. No stop string cuts what a grammar holds."""
        include = self.resolved.params.include_stop_str_in_output
        if self.reply_stops:
            return ReplyStopFinder(self.reply_stops, include)
        return None if self.grammar else StopFinder(self.resolved.stop_strings, include)


@dataclass
class Sent:
    """What a stream has had of a sample, from which another engine can go on."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    measures: list[Measures] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    aborted: bool = False

    def add(self, delta: Delta, measures: Iterable[Measures]) -> None:
        self.tokens += delta.token_ids
        self.logprobs += delta.token_logprobs
        self.top_logprobs += delta.top_logprobs
        self.measures += measures
        self.versions += delta.token_versions
        self.aborted = delta.finish_reason == "abort"


class Sample:
    """Whoever adds a token calls `settle`, if that can matter: see `checks_every_token`."""

    __slots__ = (
        "_ahead", "_confidence", "_detokenizer", "_key", "_pieces", "_silent", "_stops",
        "_streamed", "_versions", "checks_every_token", "finish_reason", "group", "index",
        "last_position", "lists_top", "logprobs", "matcher", "measured", "measures", "resolved",
        "routes", "slot", "stop_reason", "stop_tokens", "tokens", "top_logprobs",
    )  # fmt: skip

    def __init__(self, group: SampleGroup, path: seeds.Path, index: int, version: int = 0) -> None:
        self.group, self.index = group, index
        self.resolved = resolved = group.resolved
        self.stop_tokens, self.lists_top = resolved.stop_tokens, bool(resolved.params.top_logprobs)
        self.matcher = group.constraint or group.grammar
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.measured, self.measures = bool(resolved.metadata.measures), list[Measures]()
        prunes = resolved.params.min_confidence is not None
        self._confidence = Confidence(resolved.params.confidence_window) if prunes else None
        self.routes: Routes = []  # Its sequence's, by the time that it ends.
        self._versions = {0: version}  # Of the weights, by the first token that each drew.
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.slot = 0  # The engine's. 0 is none.
        self.last_position = group.before.length + group.max_tokens - 1
        self._stops = group.stop_finder() if resolved.params.stop else None
        # Otherwise its text is decoded at the end, all at once.
        self._detokenizer = group.detokenizer.copy() if group.streamed or self._stops else None
        # Each token must be settled, and not just a stop token or that at the last position.
        self.checks_every_token = bool(self._detokenizer or self.matcher or prunes)
        self._key = seeds.stream_key(path, resolved.params.seed)
        self._silent = False  # Its last token is no part of its text.
        self._pieces: list[str] = []  # Of its text: one for each token, which may be empty.
        self._streamed = 0
        self._ahead: list[tuple[Matcher, Mask]] = []  # Its grammar after each token of a draft.

    def metadata(self, row: int = 0) -> SamplingMetadata:
        """For its next token, after `row` tokens of a draft. Only a grammar changes it."""
        metadata = SamplingMetadata(self._key, row, *self.group.metadata[2:])
        if not self.matcher:
            return metadata
        mask = (
            self._ahead[row - 1][1] if row else self.resolved.mask(self.matcher, len(self.tokens))
        )
        return metadata._replace(allowed=mask)

    def look_ahead(self, draft: list[int]) -> int:
        """How many tokens of a draft its grammar lets it draw and go on from."""
        matcher, ahead = self.matcher, list[tuple[Matcher, Mask]]()
        with suppress(GrammarError):  # It is the sample's error only if that gets there.
            for drawn, token in enumerate(draft, len(self.tokens) + 1):
                matcher = matcher.after(token) if matcher and has(matcher.mask, token) else None
                if not matcher or matcher.complete:
                    break
                ahead.append((matcher, self.resolved.mask(matcher, drawn)))
        self._ahead = ahead
        return len(ahead)

    def accept(self, sampled: SampledToken) -> None:
        token, logprob, top, measures = sampled
        self.tokens += [token]
        self.logprobs += [logprob]
        if self.lists_top:
            self.top_logprobs += [top]
        if self.measured:
            self.measures += [measures]
        self.settle()

    def settle(self) -> None:
        """Follow its last token in the grammar and in the text, and see whether that ends it."""
        token, resolved, params = self.tokens[-1], self.resolved, self.resolved.params
        if self.logprobs[-1] != self.logprobs[-1]:
            raise FloatingPointError(NOT_FINITE)
        confidence = self._confidence.add(self.measures[-1][2]) if self._confidence else math.inf
        if self._advance(token) if self.matcher else token in resolved.stop_tokens:
            self.finish_reason, self.stop_reason = "stop", resolved.stop_reasons.get(token)
            shown = self.stop_reason is not None or isinstance(params, VllmParams)
            self._silent = not (params.include_stop_str_in_output and shown)
        elif self.matcher and self.matcher.complete:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.group.max_tokens:
            self.finish_reason = "length"
        elif self.index in self.group.stopped:
            self.finish_reason = "abort"
        elif confidence < (params.min_confidence or 0) and len(self.tokens) >= params.min_tokens:
            self.finish_reason = "pruned"
        if self.finish_reason:
            self._ahead = []
        if self._detokenizer:
            text = "" if self._silent else self._detokenizer.push(token)
            text += self._detokenizer.flush() if self.finish_reason else ""
            if self._stops:
                may_stop = len(self.tokens) >= params.min_tokens
                text, stop = self._stops.push(token, text, may_stop, self.finish_reason)
                if stop:
                    self.finish_reason, self.stop_reason = "stop", stop
            self._pieces.append(text)

    def replay(self, sent: Sent) -> None:
        """Take the tokens as if it had drawn and streamed them. It has none of its own yet."""
        present = version = self._versions[0]
        drawn: Any = zip_longest(sent.tokens, sent.logprobs, sent.top_logprobs, sent.measures)
        for sampled, drew in zip(drawn, sent.versions, strict=True):
            if drew != version:
                self.note_version(version := drew)
            self.accept(sampled)
        self.note_version(present)
        self._streamed = len(self.tokens)
        if sent.aborted:
            self.abort()

    def note_version(self, version: int) -> None:
        self._versions[len(self.tokens)] = version

    def abort(self) -> None:
        if self._detokenizer and not self.finish_reason:
            held = self._stops.held if self._stops else ""
            self._pieces.append(held + self._detokenizer.flush())
        self.finish_reason, self.stop_reason = "abort", None

    def delta(self) -> Delta:
        first, self._streamed = self._streamed, len(self.tokens)
        return Delta(
            index=self.index,
            text="".join(self._pieces[first:]),
            token_ids=self.tokens[first:],
            token_logprobs=self.logprobs[first:],
            top_logprobs=self.top_logprobs[first:],
            token_versions=self._token_versions(first),
            routed_experts=self._routed_experts() if self.finish_reason else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            **self._measured(first),
        )

    def output(self) -> Output:
        assert self.finish_reason
        said = self.tokens[:-1] if self._silent else self.tokens
        text = "".join(self._pieces) if self._detokenizer else self.group.detokenizer.whole(said)
        return Output(
            index=self.index,
            text=text,
            token_ids=self.tokens,
            token_logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            token_versions=self._token_versions(0),
            routed_experts=self._routed_experts(),
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            **self._measured(0),
        )

    def _measured(self, first: int) -> dict[str, Any]:
        """The fields that were asked for, from a token on."""
        if not self.measured:
            return {}
        params, measures, fields = self.resolved.params, self.measures[first:], dict[str, Any]()
        if params.logprobs_mode == "both":
            fields["sampling_logprobs"] = [logprob for logprob, _, _ in measures]
        if params.return_entropy:
            fields["token_entropies"] = [entropy for _, entropy, _ in measures]
        if self._confidence and self.tokens:
            fields["confidence"] = self._confidence.lowest
        return fields

    def _token_versions(self, first: int) -> list[int]:
        versions, stop = list[int](), len(self.tokens)
        for start in reversed(self._versions):
            versions[:0] = [self._versions[start]] * (stop - (start if start > first else first))
            if (stop := start) <= first:
                break
        return versions

    def _routed_experts(self) -> Any:
        """Its last token has not run. One that was aborted may lack others too."""
        stop = self.group.before.length + len(self.tokens) - 1
        known = self.resolved.params.return_routed_experts and len(self.routes) >= stop
        return self.routes[self.resolved.routes_from : stop] if known and self.tokens else None

    def _advance(self, token: int) -> bool:
        """Move on in the grammar. True if the token stops the sample, and so is not of its text."""
        before, resolved = self.matcher, self.resolved
        assert before
        self.matcher = before.after(token)
        if self.matcher is None:
            if not (before.accepting and token in resolved.stop_tokens):
                raise GrammarError(
                    f"the grammar is too complex to follow: it refused token {token}"
                )
            return True
        if token not in resolved.stop_tokens:
            return False
        if self.matcher.complete and token in resolved.tokenizer.special_ids:
            return True  # The grammar ends with it.
        pauses = not self.group.grammar and token in resolved.stop_reasons
        return (before.accepting or pauses) and len(self.tokens) > resolved.params.min_tokens
