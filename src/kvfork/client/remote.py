"""A trainer's client of `kvfork serve`. See docs/server.md."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, starmap
from typing import Any, Self
from urllib.parse import urlencode

import urllib3
from torch import nn

from kvfork.arguments.checks import optional
from kvfork.client import wire
from kvfork.client.ranks import Ranks
from kvfork.engine.updates import check_running
from kvfork.loading.weights.checks import dense, named_pairs, whole
from kvfork.loading.weights.live import LiveModel, lora_of
from kvfork.loading.weights.sent import Sent
from kvfork.loading.weights.update import NamedTensors

_CONNECT_SECONDS = 30  # An answer has no deadline: it may wait for a pause to end.
_KEPT_CONNECTIONS = 1024  # As many as a server queues by default.


class _WeightsChangedError(ValueError):
    """The server's weights are not those that the update builds on."""


class ServerClient:
    """A refusal is a ValueError with the server's message, and a failure a RuntimeError.

    Threads may share it, but only one at a time may load weights.
    """

    def __init__(self, url: str, admin_key: str | None = None, api_key: str | None = None) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise ValueError(f"url must begin with http:// or https://, not {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        key = admin_key or api_key  # The admin key opens every route.
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=None)
        self._pool = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, retries=False, timeout=timeout)
        self._sent, self._weights_id = Sent(), ""

    @property
    def weights_version(self) -> int:
        return int(self.request("GET", "/weight_info")["weight_version"])

    def load_weights(
        self, weights: nn.Module | NamedTensors, version: int | None = None, running: str = "wait"
    ) -> int:
        """As `LLM.load_weights`. If the weights are sharded, every rank must call it."""
        query = {"version": optional("version", version, 0), "running": check_running(running)}
        if not isinstance(weights, nn.Module):
            ranks, files = _named(weights)
            return int(self._upload(ranks, wire.WEIGHTS_ROUTE, query, files)["weight_version"])
        live, ranks = LiveModel(weights), Ranks(weights.parameters())
        info = ranks.on_first(lambda: self.request("GET", "/weight_info"))
        if info["weights_id"] == self._weights_id:
            with suppress(_WeightsChangedError):  # By somebody else, just now.
                return self._load_model(ranks, live, self._sent, query)
        return self._load_model(ranks, live, Sent(), query)

    def load_lora(self, name: str, adapter: nn.Module) -> None:
        """Serve a PEFT model's adapter as the model `name`. A name again replaces it."""
        if not isinstance(adapter, nn.Module):
            raise TypeError(f"adapter must be a PEFT model, not {type(adapter).__name__}")
        files = wire.files_of(lora_of(adapter))
        self._upload(Ranks(adapter.parameters()), wire.LORA_ROUTE, {"lora_name": name}, files)

    def unload_lora(self, name: str) -> None:
        self.request("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    def pause(self, running: str = "keep") -> None:
        again = check_running(running) == "recompute"
        self.request("POST", f"/pause?mode={'keep' if again else running}&clear_cache={again}")

    def resume(self) -> None:
        self.request("POST", "/resume")

    def request(self, method: str, path: str, json: object = None) -> dict[str, Any]:
        """Any route. An answer in plain text comes as `{"message": text}`."""
        return self._send(method, path, json=json)

    def close(self) -> None:
        self._pool.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_model(
        self, ranks: Ranks, live: LiveModel, sent: Sent, query: Mapping[str, object]
    ) -> int:
        changed, after = sent.changed(live)
        ties, names = live.ties(), set(changed)
        # A head that is trained alone may be the server's embedding too. With both, it can refuse.
        shape = live.model.get_input_embeddings().weight.shape
        tables = {name for name, tensor in live.stored.items() if tensor.shape == shape}
        if names & tables:
            names |= tables
        needed = [name for name in live if name not in ties]
        rest = {"whole": True} if names.issuperset(needed) else {"after": self._weights_id}
        base = ({name: live[name]} for name in needed if name in names)
        files = chain(base, wire.files_of(live.adapter))
        answer = self._upload(ranks, wire.WEIGHTS_ROUTE, {**query, **rest, "lora": True}, files)
        self._sent, self._weights_id = after, answer["weights_id"]
        return int(answer["weight_version"])

    def _upload(
        self,
        ranks: Ranks,
        route: str,
        query: Mapping[str, object],
        files: Iterator[wire.File],
    ) -> dict[str, Any]:
        path = f"{route}?{urlencode({k: v for k, v in query.items() if v is not None})}"
        return ranks.on_first(lambda: self._send("POST", path, body=wire.encode(files)), files)

    def _send(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        if not path.startswith("/"):
            raise ValueError(f"path must begin with a slash, not {path!r}")
        try:
            response = self._pool.request(method, self.url + path, headers=self._headers, **content)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"no answer from the server at {self.url}: {error}") from error
        answer: Any = None
        with suppress(ValueError):
            answer = response.json()
        if not isinstance(answer, dict):
            answer = {"message": response.data.decode(errors="replace")}
        if response.status != 200:
            raise _error(response.status, path, answer)
        result: dict[str, Any] = answer
        return result


def _error(status: int, path: str, answer: Mapping[str, Any]) -> Exception:
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    message = str(error.get("message", answer))
    if error.get("code") == "unknown_url":
        route = path.partition("?")[0]
        message = f"the server has no {route}: routes for trainers need --admin or --admin-key"
    if error.get("code") == "weights_changed":
        return _WeightsChangedError(message)
    return (ValueError if 400 <= status < 500 else RuntimeError)(message)


def _gathered(name: str, tensor: object) -> wire.File:
    return {name: whole(dense(name, tensor))}


def _named(weights: Any) -> tuple[Ranks, Iterator[wire.File]]:
    """A source that makes its tensors as they are asked for is sharded if its first one is."""
    pairs = named_pairs(weights, "a model")
    if isinstance(weights, dict | list | tuple):
        seen = list(pairs)
    else:
        seen = [first] if (first := next(pairs, None)) else []
    if not seen:
        raise ValueError("weights is empty")
    return Ranks(tensor for _, tensor in seen), starmap(_gathered, chain(iter(seen), pairs))
