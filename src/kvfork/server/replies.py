"""A call's results in the API's shapes, whole or as chunks."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from kvfork.outputs import Delta, Output
from kvfork.server.call import Call, Part
from kvfork.server.spelling import Spelling

# JSON has no infinity, and this is the API's own figure for "very unlikely".
LOWEST_LOGPROB = -9999.0

Json = dict[str, Any]
Scored = tuple[int, float, dict[int, float]]  # A token, its logprob, and the likeliest tokens.


def event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


class Reply:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, spelling: Spelling, model: str, include_usage: bool) -> None:
        self.call = call
        self._spelling = spelling
        self._include_usage = include_usage
        identifier = f"{self.id_prefix}-{uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self) -> str:
        choices = [
            self._choice(index, output)
            for index, part in enumerate(self.call.parts)
            for output in (part.request.result().outputs if part.request else self._nothing())
        ]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return json.dumps(self._head | body, allow_nan=False)

    def chunk(self, part: int, delta: Output | Delta) -> str:
        return self._chunk([self._choice(part, delta)], None)

    def last_chunks(self) -> Iterator[str]:
        for index, part in enumerate(self.call.parts):
            if not part.request:
                yield from (self.chunk(index, output) for output in self._nothing())
        if self._include_usage:
            yield self._chunk([], self._usage())
        yield "data: [DONE]\n\n"

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json], usage: Json | None) -> str:
        body = {"object": self.chunk_object, "choices": choices}
        return event(self._head | body | ({"usage": usage} if self._include_usage else {}))

    def _choice(self, part: int, new: Output | Delta) -> Json:
        index = part * self.call.n + new.index
        content = self._content(self.call.parts[part], index, new, first=index not in self._begun)
        self._begun.add(index)
        return {"index": index, "logprobs": None, **content, "finish_reason": new.finish_reason}

    def _nothing(self) -> list[Output]:
        """The outputs of max_tokens=0."""
        empty: Json = {"text": "", "token_ids": [], "token_logprobs": [], "top_logprobs": []}
        return [Output(index=i, finish_reason="length", **empty) for i in range(self.call.n)]

    def _usage(self) -> Json:
        parts = self.call.parts
        prompt = sum(len(part.tokens) for part in parts)
        completion = sum(part.request.tokens_drawn for part in parts if part.request)
        # A prompt that is scored is computed whole.
        cached = sum(p.request.cached_tokens for p in parts if p.request and not p.scoring)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunk(self, part: int, delta: Output | Delta) -> str:
        if delta.index in self._begun:
            return super().chunk(part, delta)
        # The role comes alone: the official client counts a first chunk's logprobs twice.
        role = {"role": "assistant", "content": "", "refusal": None}
        opening = {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
        return self._chunk([opening], None) + super().chunk(part, delta)

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        content: Json = {"delta": {"content": new.text}}
        if not self.call.stream:
            content = {"message": {"role": "assistant", "content": new.text, "refusal": None}}
        if self.call.top_logprobs is not None:
            entries = [
                self._entry(token, logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in top.items()]}
                for token, logprob, top in _scored(new)
            ]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling.label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._spelling.bytes_of(token)),
        }


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, spelling: Spelling, model: str, include_usage: bool) -> None:
        super().__init__(call, spelling, model, include_usage)
        self._offsets = Counter[int]()  # Of each choice's next token, in the choice's text.

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        echo = (part.echo or "") if first else ""
        if self.call.top_logprobs is None:
            return {"text": echo + new.text}
        tokens, scored, offsets = new.token_ids, _scored(new), []
        unscored: list[None] = []
        if first and part.scoring:
            tokens, unscored = part.tokens + tokens, [None]
            scored[:0] = [(token, logprob, dict(top)) for token, logprob, top in part.scoring.picks]
            offsets = self._place(index, part.tokens, echo)
            self._offsets[index] = len(echo)
        logprobs = {
            "tokens": list(map(self._spelling.label, tokens)),
            "token_logprobs": [*unscored, *(max(one[1], LOWEST_LOGPROB) for one in scored)],
            "top_logprobs": [*unscored, *map(self._alternatives, scored)],
            "text_offset": offsets + self._place(index, new.token_ids, ""),
        }
        return {"text": echo + new.text, "logprobs": logprobs}

    def _alternatives(self, scored: Scored) -> dict[str, float]:
        """The likeliest tokens, and always the chosen one."""
        chosen, chosen_logprob, top = scored
        labelled: dict[str, float] = {}
        for token, logprob in (top | {chosen: chosen_logprob}).items():
            labelled.setdefault(self._spelling.label(token), max(logprob, LOWEST_LOGPROB))
        return labelled

    def _place(self, index: int, tokens: list[int], echo: str) -> list[int]:
        """Where each token starts. A special one takes room only if the `echo` spells it out."""
        spelling, offsets = self._spelling, []
        for token in tokens:
            at = self._offsets[index]
            offsets.append(at)
            if token not in spelling.special_ids or echo.startswith(spelling.label(token), at):
                # In UTF-8, bytes of the form 10xxxxxx go on with a character already counted.
                self._offsets[index] += sum(byte >> 6 != 2 for byte in spelling.bytes_of(token))
        return offsets


def _scored(new: Output | Delta) -> list[Scored]:
    tops = [*new.top_logprobs] or [{}] * len(new.token_ids)
    return list(zip(new.token_ids, new.token_logprobs, tops, strict=True))
