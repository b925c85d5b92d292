"""A call's results in the API's shapes, whole or as chunks."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from kvfork.outputs import Delta, Output
from kvfork.sampling.draw import Pick
from kvfork.server.call import ApiCall, Part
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

    def __init__(self, call: ApiCall, spelling: Spelling, model: str, include_usage: bool) -> None:
        self.call = call
        self._spelling = spelling
        self._include_usage = include_usage
        identifier = f"{self.id_prefix}-{uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self) -> list[str]:
        """In pieces, since one call of `dumps` or `join` holds up every other thread."""
        rest = json.dumps(self._head | {"object": self.whole_object, "usage": self._usage()})
        pieces = [rest[:-1], ', "choices": [']
        for part in self.call.parts:
            for output in part.samples.result().outputs if part.samples else self._nothing():
                pieces += json.dumps(self._choice(part, output), allow_nan=False), ", "
        return [*pieces[:-1], "]}"]

    def chunk(self, part: Part, delta: Output | Delta) -> str:
        return self._chunk([self._choice(part, delta)], None)

    def last_chunks(self) -> Iterator[str]:
        for part in self.call.parts:
            if not part.samples:
                yield from (self.chunk(part, output) for output in self._nothing())
        if self._include_usage:
            yield self._chunk([], self._usage())
        yield "data: [DONE]\n\n"

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json], usage: Json | None) -> str:
        body = {"object": self.chunk_object, "choices": choices}
        return event(self._head | body | ({"usage": usage} if self._include_usage else {}))

    def _choice(self, part: Part, new: Output | Delta) -> Json:
        index = part.index * self.call.n + new.index
        content = self._content(part, index, new, first=index not in self._begun)
        self._begun.add(index)
        return {"index": index, "logprobs": None, **content, "finish_reason": new.finish_reason}

    def _nothing(self) -> list[Output]:
        """The outputs of max_tokens=0."""
        empty: Json = {"text": "", "token_ids": [], "token_logprobs": [], "top_logprobs": []}
        return [Output(index=i, finish_reason="length", **empty) for i in range(self.call.n)]

    def _usage(self) -> Json:
        parts = self.call.parts
        prompt = sum(len(part.tokens) for part in parts)
        completion = sum(part.samples.tokens_drawn for part in parts if part.samples)
        # A prompt that is scored is computed whole.
        cached = sum(p.samples.cached_tokens for p in parts if p.samples and not p.scores)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunk(self, part: Part, delta: Output | Delta) -> str:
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

    def __init__(self, call: ApiCall, spelling: Spelling, model: str, include_usage: bool) -> None:
        super().__init__(call, spelling, model, include_usage)
        self._offsets = Counter[int]()  # Of each choice's next token, in the choice's text.
        self._echoes: dict[Part, Json] = {}

    def _content(self, part: Part, index: int, new: Output | Delta, *, first: bool) -> Json:
        echo = (part.echo or "") if first else ""
        if self.call.top_logprobs is None:
            return {"text": echo + new.text}
        before: Json = {}
        if first and part.scores:
            if part not in self._echoes:
                self._echoes[part] = self._echo_logprobs(part, part.scores.picks[0], index)
            before, self._offsets[index] = self._echoes[part], len(echo)
        logprobs = self._logprobs(_scored(new), self._place(index, new.token_ids, ""))
        logprobs = {name: before.get(name, []) + values for name, values in logprobs.items()}
        return {"text": echo + new.text, "logprobs": logprobs}

    def _logprobs(self, scored: list[Scored], offsets: list[int]) -> Json:
        return {
            "tokens": [self._spelling.label(token) for token, _, _ in scored],
            "token_logprobs": [max(logprob, LOWEST_LOGPROB) for _, logprob, _ in scored],
            "top_logprobs": list(map(self._alternatives, scored)),
            "text_offset": offsets,
        }

    def _echo_logprobs(self, part: Part, picks: list[Pick], index: int) -> Json:
        """Of the prompt, whose first token has no logprob. All its choices repeat them."""
        scored = [(part.tokens[0], 0.0, []), *picks]
        offsets = self._place(index, part.tokens, part.echo or "")
        logprobs = self._logprobs([(token, p, dict(top)) for token, p, top in scored], offsets)
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs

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
