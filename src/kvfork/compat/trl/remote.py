"""Rollouts on a server. Each turn sends all its tokens, and the prefix cache has the old ones."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

from kvfork.client.remote import ServerClient
from kvfork.compat.trl.correction import Precision
from kvfork.compat.trl.episode import Episode, Turn, alike
from kvfork.compat.trl.settings import TAKEN
from kvfork.loading.weights.checks import is_sharded
from kvfork.params import SamplingParams

_REQUESTS = 512  # At once, from all processes: half of the server's usual queue.
_LOWEST_BIAS = -100  # Of the OpenAI API.
# A client knows what it has sent, and so spares a LoRA's frozen weights.
_CLIENTS: WeakKeyDictionary[Any, dict[object, ServerClient]] = WeakKeyDictionary()


class RemoteSampler:
    def __init__(self, trainer: Any, url: str, options: Mapping[str, Any]) -> None:
        for name in sorted(options.keys() - {"admin_key", "api_key"}):
            raise TypeError(f"with a server, {name} is not rollout's to set: see `kvfork serve`")
        clients, accelerator = _CLIENTS.setdefault(trainer, {}), trainer.accelerator
        if (address := (url, *options.items())) not in clients:
            clients[address] = ServerClient(url, **options)
        self._client, self._trainer = clients[address], trainer
        config = self._client.request("GET", "/server_info?config_format=json")["vllm_config"]
        model, cache = config["model_config"], config["cache_config"]
        self.max_length: int = model["max_model_len"]
        self.precision = Precision(model["dtype"], model["quantization"], cache["cache_dtype"])
        self.logprobs_modes: Sequence[str] = (
            "sampling" if model["logprobs_mode"] == "processed_logprobs" else "raw",
        )
        # No process may still be sampling when the weights change, or begin before they have.
        accelerator.wait_for_everyone()
        if accelerator.is_main_process or any(map(is_sharded, trainer.model.parameters())):
            self._client.load_weights(trainer.model)
        accelerator.wait_for_everyone()
        self._pool = ThreadPoolExecutor(max(1, _REQUESTS // accelerator.num_processes))

    def draw(self, wanted: Mapping[Episode, SamplingParams]) -> dict[Episode, Turn]:
        groups = alike(wanted)
        bodies = [
            {"prompt": tokens, "n": len(group), **_fields(wanted[group[0]])}
            for tokens, group in groups.items()
        ]
        answers = self._pool.map(self._complete, bodies)
        return {
            episode: Turn(choice["token_ids"], choice["logprobs"]["token_logprobs"])
            for group, choices in zip(groups.values(), answers, strict=True)
            for episode, choice in zip(group, choices, strict=True)
        }

    def score(self, episodes: list[Episode]) -> list[list[float]]:
        if self._trainer.temperature != 1:
            raise ValueError(
                "this trainer reads logprobs at its temperature, but a server scores only at 1: "
                "use temperature=1, or `--logprobs-mode processed_logprobs` with no top_k, top_p, "
                "min_p or penalty"
            )
        asked = {"max_tokens": 0, "echo": True, "logprobs": 0}
        answers = self._pool.map(self._complete, [{"prompt": e.tokens, **asked} for e in episodes])
        return [
            choice["logprobs"]["token_logprobs"][len(episode.prompt) :]
            for episode, [choice] in zip(episodes, answers, strict=True)
        ]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _complete(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        choices = self._client.request("POST", "/v1/completions", body)["choices"]
        if any(choice["finish_reason"] == "abort" for choice in choices):
            raise RuntimeError("the server aborted a rollout: another client may have paused it")
        return sorted(choices, key=lambda choice: choice["index"])


def _fields(params: SamplingParams) -> dict[str, Any]:
    biases = {token: max(bias, _LOWEST_BIAS) for token, bias in (params.logit_bias or {}).items()}
    fields = {name: getattr(params, name) for name in (*TAKEN, "seed", "ignore_eos")}
    return fields | {"logit_bias": biases, "logprobs": 0, "return_token_ids": True}
