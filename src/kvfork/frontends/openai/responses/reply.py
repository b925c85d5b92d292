"""A response, and the events that build it."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count

from kvfork.frontends.openai.blocks import Block, BlockReply
from kvfork.frontends.openai.call import ApiCall
from kvfork.frontends.openai.choices import logprob_entries
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.responses.body import ResponsesBody
from kvfork.frontends.openai.spelling import Spelling
from kvfork.sampling.metadata import ScoredToken

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "reasoning", "safety_identifier", "store", "text", "tool_choice", "tools", "top_logprobs",
    "user",
}  # fmt: skip


def response_of(item_id: str) -> str:
    """The id of the response that has an item."""
    return re.sub(r"^[a-z]+_(\w+)_\d+$", r"resp_\1", item_id)


class ResponsesReply(BlockReply):
    def __init__(self, call: ApiCall, body: ResponsesBody, spelling: Spelling, model: str) -> None:
        super().__init__(call, body, spelling, model)
        self._secret = secrets.token_hex(20)  # No client chooses it, as one may a `request_id`.
        self.id, self._numbers = f"resp_{self._secret}", count()
        self._begun = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "truncation": "disabled",
            "temperature": call.params.temperature,
            "top_p": call.params.top_p,
            **{name: getattr(body, name) for name in _ECHOED},
            **body.model_dump(include={"reasoning", "text"}),
        }

    def first_chunks(self) -> list[str]:
        kinds = "response.created", "response.in_progress"
        return [self._spelt({"type": kind, "response": self._begun} for kind in kinds)]

    def last_chunks(self) -> Iterator[str]:
        response = self._final()
        yield self._spelt([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": str(error)}
        failed = self._begun | {"status": "failed", "error": cause, "output": self._output()}
        # The official client raises only at an event that has an `error`.
        raised = {"type": "error", **cause, "param": error.param, **error.body()}
        return self._spelt([{"type": "response.failed", "response": failed}, raised])

    def _spelt(self, events: Iterable[Json]) -> str:
        return super()._spelt(one | {"sequence_number": next(self._numbers)} for one in events)

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        item |= {} if block.call else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._within(block, "response.content_part.added", part=self._content(block))

    def _grown(self, block: Block, text: str, scored: list[ScoredToken]) -> Iterator[Json]:
        more = self._logprobs(block, scored)
        yield self._within(block, f"{_EVENTS[block.kind]}.delta", delta=text, **more)

    def _closed(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.call:
            yield self._within(block, done, arguments=block.text, name=block.call.name)
        else:
            yield self._within(block, done, text=block.text, **self._logprobs(block, block.scored))
            yield self._within(block, "response.content_part.done", part=self._content(block))
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _final(self) -> Json:
        given, drawn = len(self._part.tokens), len(self._tokens)
        usage = {
            "input_tokens": given,
            "input_tokens_details": {
                "cached_tokens": self._job.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": drawn,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": given + drawn,
        }
        end: Json = {"status": "completed", "completed_at": int(time.time())}
        if self._finish_reason != "stop":  # The API has no reason that stands for an abort.
            reason = "max_output_tokens" if self._finish_reason == "length" else None
            end = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return self._begun | end | {"output": self._output(), "usage": usage, **self._token_ids()}

    def _output(self) -> list[Json]:
        return list(map(self._item, self._blocks))

    def _item(self, block: Block) -> Json:
        status = "in_progress" if block.open else "incomplete" if block.cut_off else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if call := block.call:
            fields = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call", **fields}
        item["content"] = [self._content(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._secret}_{block.index}"

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs(block, block.scored)
        return {"type": "output_text", "text": block.text, "annotations": [], **logprobs}

    def _logprobs(self, block: Block, scored: list[ScoredToken]) -> Json:
        if block.kind != "text":
            return {}
        return {"logprobs": logprob_entries(scored, self._spelling, self.call.tokens_as_ids)}

    def _within(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": kind, **place, **({} if block.call else {"content_index": 0}), **fields}
