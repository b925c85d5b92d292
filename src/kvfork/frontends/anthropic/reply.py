"""A message, and the events that build it."""

from collections.abc import Iterator
from hashlib import sha256

from kvfork.frontends.anthropic.body import MessagesBody
from kvfork.frontends.anthropic.errors import error_body
from kvfork.frontends.openai.blocks import Block, BlockReply, Kind
from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.spelling import Spelling
from kvfork.outputs import Delta
from kvfork.sampling.metadata import ScoredToken

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, call: ApiCall, body: MessagesBody, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, spelling, model)
        self.id = f"msg_{self._request_id}"
        self._thinks = body.thinking.type != "disabled"
        self._max_tokens = body.max_tokens
        self._started = False

    def chunk(self, part: Part, delta: Delta) -> str:
        if self._started:
            return super().chunk(part, delta)
        self._started = True  # Only now is it known how much of the prompt was cached.
        start = self._spelt([{"type": "message_start", "message": self._message()}])
        return start + super().chunk(part, delta)

    def last_chunks(self) -> Iterator[str]:
        end = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield self._spelt([end | self._token_ids(), {"type": "message_stop"}])

    def failure(self, error: ApiError) -> str:
        return self._spelt([error_body(error)])

    def _shows(self, kind: Kind) -> bool:
        return self._thinks or kind != "reasoning"

    def _opened(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, text: str, scored: list[ScoredToken]) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, field: text})

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def _final(self) -> Json:
        return self._message() | self._ending() | self._token_ids()

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(_content, self._blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        calls, stop = [block for block in self._blocks if block.call], None
        if self._finish_reason == "abort":
            reason = "pause_turn"
        elif self._finish_reason == "length":
            full = len(self._tokens) < self._max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        # Clients fill in what a broken call's input lacks, and must not be told to run that.
        elif calls and not any(block.cut_off for block in calls):
            reason = "tool_use"
        elif isinstance(self._stop_reason, str):
            reason, stop = "stop_sequence", self._stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        cached = self._job.cached_tokens
        return {
            "input_tokens": len(self._part.tokens) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._tokens),
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens()},
        }


def _content(block: Block) -> Json:
    if call := block.call:
        return {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": block.arguments or {},
        }
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    signature = "" if block.open else _signature(block)
    return {"type": "thinking", "thinking": block.text, "signature": signature}


def _signature(block: Block) -> str:
    """Clients drop thinking that has none. It is not checked when it comes back."""
    return sha256(block.text.encode()).hexdigest()


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
