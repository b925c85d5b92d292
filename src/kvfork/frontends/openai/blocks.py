"""One chat sample as a row of blocks, which the Responses and the Messages APIs both spell."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.choices import scored_tokens
from kvfork.frontends.openai.protocol import Envelope
from kvfork.frontends.openai.replies import Json, Reply, event
from kvfork.frontends.openai.spelling import Spelling
from kvfork.outputs import Delta, FinishReason, Output
from kvfork.sampling.metadata import ScoredToken
from kvfork.text.incremental import Detokenizer
from kvfork.text.reader import Reader
from kvfork.text.replies.events import (
    Arguments,
    CallBegun,
    CallEnded,
    Content,
    Event,
    Reasoning,
    message_of,
)

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int
    call: CallBegun | None = None
    pieces: list[str] = field(default_factory=list)  # Of its text, or of a call's arguments.
    scored: list[ScoredToken] = field(default_factory=list)  # Of a text, if they are wanted.
    arguments: Json | None = None  # Of a call that is well formed.
    open: bool = True
    cut_off: bool = False  # Or a malformed call.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A subclass says which events a block's beginning, growth and end are."""

    def __init__(self, call: ApiCall, body: Envelope, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, model)
        [self._part] = call.parts
        assert self._part.chat
        assert self._part.samples
        self._prompt, self._job, self._spelling = self._part.chat, self._part.samples, spelling
        self._reader = Reader(self._prompt)
        self._blocks: list[Block] = []
        self._tokens: list[int] = []
        self._unspoken: list[ScoredToken] = []  # Since the last event.
        self._finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None

    def whole(self) -> list[str]:
        [output] = self._job.result().outputs
        for new in [output] if self.call.top_logprobs is None else self._by_token(output):
            list(self._read(new))
        return [json.dumps(self._final(), allow_nan=False)]

    def chunk(self, part: Part, delta: Delta) -> str:
        return self._spelt(self._read(delta))

    def _opened(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str, scored: list[ScoredToken]) -> Iterable[Json]:
        raise NotImplementedError

    def _closed(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def _final(self) -> Json:
        raise NotImplementedError

    def _spelt(self, events: Iterable[Json]) -> str:
        return "".join(event(one, named=True) for one in events)

    def _shows(self, kind: Kind) -> bool:
        return True

    def _token_ids(self) -> Json:
        ids = {"prompt_token_ids": self._part.tokens, "token_ids": self._tokens}
        return ids if self._with_ids else {}

    def _as_message(self) -> Json:
        """As the library gives it."""
        events: list[Event] = []
        for block in self._blocks:
            said = Reasoning if block.kind == "reasoning" else Content
            events += [block.call, CallEnded(block.arguments)] if block.call else [said(block.text)]
        return message_of(events)

    def _reasoning_tokens(self) -> int:
        """Up to its closing marker, with that."""
        markers = self._prompt.form.reasoning
        if not (markers and any(block.kind == "reasoning" for block in self._blocks)):
            return 0
        spelt = list(map(self._spelling.bytes_of, self._tokens))
        before, marker, _ = b"".join(spelt).partition(markers.close.encode())
        return bisect_left(list(accumulate(map(len, spelt))), len(before + marker)) + 1

    def _read(self, new: Output | Delta) -> Iterator[Json]:
        self._tokens += new.token_ids
        self._finish_reason, self._stop_reason = new.finish_reason, new.stop_reason
        if self.call.top_logprobs is not None:
            special = self._spelling.special_ids
            self._unspoken += (one for one in scored_tokens(new) if one[0] not in special)
        for one in self._reader.read(new):
            yield from self._take(one)
        if new.finish_reason:
            if not any(block.kind != "reasoning" for block in self._blocks) and (
                new.finish_reason == "stop" or not self._blocks
            ):
                yield from self._open("text")  # Clients look for an answer, if only an empty one.
            yield from self._close(cut_off=new.finish_reason != "stop")

    def _take(self, one: Event) -> Iterator[Json]:
        match one:
            case Reasoning(text) if self._shows("reasoning"):
                yield from self._grow("reasoning", text)
            case Content(text):
                yield from self._grow("text", text)
            case CallBegun():
                yield from self._open("call", one)
            case Arguments(text):
                yield from self._grow("call", text)
            case CallEnded(None) if not self.call.stream:  # Nobody has seen it begin.
                self._blocks.pop()
                for block in self._blocks[-1:]:
                    block.open = block.kind == "text"
            case CallEnded(arguments):
                self._blocks[-1].arguments = arguments
                yield from self._close(cut_off=arguments is None)
        self._unspoken = []

    def _open(self, kind: Kind, call: CallBegun | None = None) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(Block(kind, len(self._blocks), call))
        yield from self._opened(self._blocks[-1])

    def _grow(self, kind: Kind, text: str) -> Iterator[Json]:
        scored = self._unspoken if kind == "text" else []
        if not (self._blocks and self._blocks[-1].open and self._blocks[-1].kind == kind):
            yield from self._open(kind)
            # The tokens before the text's own spell a marker.
            sizes = accumulate(len(self._spelling.bytes_of(one[0])) for one in reversed(scored))
            scored = scored[-1 - bisect_left(list(sizes), len(text.encode())) :]
        block = self._blocks[-1]
        block.pieces.append(text)
        block.scored += scored
        yield from self._grown(block, text, scored)

    def _close(self, *, cut_off: bool = False) -> Iterator[Json]:
        if self._blocks and (block := self._blocks[-1]).open:
            block.open, block.cut_off = False, cut_off
            yield from self._closed(block)

    def _by_token(self, output: Output) -> Iterator[Output | Delta]:
        """As it would have been streamed, which tells what part of the reply each token is in."""
        prompt, at, scored = self._prompt, 0, scored_tokens(output)
        detokenizer = Detokenizer(prompt.tokenizer, prompt.tokens, prompt.skip_special_tokens)
        for count, (token, logprob, top) in enumerate(scored, 1):
            last = count == len(scored)
            end = len(output.text) if last else at + len(detokenizer.push(token))
            yield Delta(
                index=0,
                text=output.text[at:end],
                token_ids=[token],
                token_logprobs=[logprob],
                top_logprobs=[top],
                finish_reason=output.finish_reason if last else None,
                stop_reason=output.stop_reason,
            )
            at = end
        if not scored:
            yield output
