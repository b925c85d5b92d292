"""A call's results as choices, whole or as chunks."""

import json
import time
from collections.abc import Iterator
from itertools import islice

from kvfork.frontends.openai import provenance
from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.protocol import Body
from kvfork.frontends.openai.replies import Json, Reply, event
from kvfork.frontends.openai.spelling import Spelling
from kvfork.outputs import MEASURED_FIELDS, Delta, Output
from kvfork.sampling.metadata import RankedTop, ScoredToken

# JSON has no infinity, and this is the API's own figure for "very unlikely".
LOWEST_LOGPROB = -9999.0


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: ApiCall, body: Body, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, model)
        self.id = f"{self.id_prefix}-{self._request_id}"
        self._spelling = spelling
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._with_versions = body.return_weight_versions
        self._listed_in_prompt = body.prompt_logprobs
        self._head = {"created": int(time.time()), "model": self._model}
        self._begun: set[int] = set()
        self._versions: dict[int, list[int]] = {}  # Of the choices that have not ended.

    def whole(self) -> list[str]:
        head = self._naming(self.whole_object) | self._head
        rest = json.dumps(head | self._once() | {"usage": self._usage()})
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

    def _naming(self, kind: str) -> Json:
        return {"id": self.id, "object": kind}

    def _once(self) -> Json:
        """Fields of the whole reply, or of its first chunk."""
        return {}

    def _chunk(self, choices: list[Json], usage: Json | None) -> str:
        body = self._naming(self.chunk_object) | self._head | {"choices": choices, **self._once()}
        return event(body | ({"usage": usage} if self._include_usage else {}))

    def _choice(self, part: Part, new: Output | Delta) -> Json:
        index = part.index * self.call.params.n + new.index
        content = self._content(part, index, new, first=index not in self._begun)
        self._begun.add(index)
        choice = {"index": index, "logprobs": None, "finish_reason": new.finish_reason, **content}
        if self._with_ids:
            choice["token_ids"] = new.token_ids
        if self._with_versions:
            self._versions.setdefault(index, []).extend(new.token_versions)
            if new.finish_reason:
                choice["weight_versions"] = provenance.spans(self._versions.pop(index))
        if self.call.params.return_routed_experts and new.finish_reason:
            choice["routed_experts"] = provenance.as_npy(new.routed_experts)
        for name in MEASURED_FIELDS:
            if (value := getattr(new, name)) is not None:
                choice[name] = value
        return choice

    def _label(self, token: int) -> str:
        return _label(token, self._spelling, self.call.tokens_as_ids)

    def _prompt_logprobs(self, part: Part) -> Json:
        """The field, if it was asked for. The first token has none."""
        if self._listed_in_prompt is None or not part.scores:
            return {}
        positions = [
            {
                str(token): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": self._spelling.label(token),
                }
                for token, logprob, rank in ranked(scored, self._listed_in_prompt)
            }
            for scored in part.scores.scores[0]
        ]
        return {"prompt_logprobs": [None, *positions]}

    def _nothing(self) -> list[Output]:
        """The outputs of max_tokens=0."""
        empty: Json = {"text": "", "token_ids": [], "token_logprobs": [], "top_logprobs": []}
        return [Output(index=i, finish_reason="length", **empty) for i in range(self.call.params.n)]

    def _usage(self) -> Json:
        parts = self.call.parts
        prompt = sum(len(part.tokens) for part in parts)
        completion = sum(part.samples.tokens_sampled for part in parts if part.samples)
        # A prompt that is scored is computed whole.
        cached = sum(p.samples.cached_tokens for p in parts if p.samples and not p.scores)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self.call.params.prediction is not None:
            counts = [pair for p in parts if p.samples for pair in p.samples.predicted()]
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(accepted for accepted, _ in counts),
                "rejected_prediction_tokens": sum(rejected for _, rejected in counts),
            }
        return usage


class OnePromptReply(ChoicesReply):
    """What there is to say of the prompt stands beside the choices, not in each."""

    def __init__(self, call: ApiCall, body: Body, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, spelling, model)
        self._unsent = {"prompt_token_ids": call.parts[0].tokens} if self._with_ids else {}

    def _once(self) -> Json:
        fields, self._unsent = self._unsent, {}
        return fields | self._prompt_logprobs(self.call.parts[0])


def scored_tokens(new: Output | Delta) -> list[ScoredToken]:
    tops = [*new.top_logprobs] or [{}] * len(new.token_ids)
    return list(zip(new.token_ids, new.token_logprobs, tops, strict=True))


def logprob_entries(scored: list[ScoredToken], spelling: Spelling, as_ids: bool) -> list[Json]:
    """As a chat has them."""

    def entry(token: int, logprob: float) -> Json:
        return {
            "token": _label(token, spelling, as_ids),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(spelling.bytes_of(token)),
        }

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in scored
    ]


def _label(token: int, spelling: Spelling, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else spelling.label(token)


def cut(scored: list[ScoredToken], count: int) -> list[ScoredToken]:
    """With no more than `count` top logprobs each."""
    return [(token, logprob, dict(islice(top.items(), count))) for token, logprob, top in scored]


def ranked(scored: ScoredToken, count: int) -> list[tuple[int, float, int | None]]:
    """The chosen token, then the `count` likeliest. A drawn one that is not listed has no rank."""
    chosen, logprob, top = scored
    unlisted = top.rank if isinstance(top, RankedTop) else None
    ranks = {token: rank for rank, token in enumerate(top, 1)}
    return [
        (token, max(value, LOWEST_LOGPROB), ranks.get(token, unlisted))
        for token, value in ({chosen: logprob} | dict(islice(top.items(), count))).items()
    ]
