"""What every API's reply to a call has to supply, whole or as a stream."""

import json
from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.protocol import Envelope
from kvfork.outputs import Delta

Json = dict[str, Any]


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent one. If it is `named`, then after its type."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, allow_nan=False)}\n\n"


class Reply:
    id: str

    def __init__(self, call: ApiCall, body: Envelope, model: str) -> None:
        self.call = call
        self._model = call.params.lora or model
        self._request_id = body.request_id or uuid4().hex
        self._with_ids = body.return_token_ids

    @property
    def names(self) -> set[str]:
        """What a client may call it. vLLM numbers the prompts of a completion."""
        return {self._request_id, self.id, f"{self.id}-0"}

    def whole(self) -> list[str]:
        """In pieces, since one call of `dumps` or `join` holds up every other thread."""
        raise NotImplementedError

    def first_chunks(self) -> Iterable[str]:
        return ()

    def chunk(self, part: Part, delta: Delta) -> str:
        """It may be empty."""
        raise NotImplementedError

    def last_chunks(self) -> Iterable[str]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> str:
        """What ends a stream in place of its last chunks."""
        return event(error.body())

    def close(self) -> None:
        """Its call is over, and its client has gone."""
