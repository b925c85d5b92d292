"""How a model's makers say that it should be sampled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvfork.loading.weights.repository import GENERATION_CONFIG, read_json

# Those that vLLM takes, with the values that ask for nothing.
_NEUTRAL = {
    "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1,
    "presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": True,
    "max_new_tokens": None,
}  # fmt: skip


def sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a generation config, under the names of `SamplingParams`."""
    found = {
        name: config[name] for name in _NEUTRAL if config.get(name) not in (None, _NEUTRAL[name])
    }
    return {"max_tokens" if name == "max_new_tokens" else name: found[name] for name in found}


def read_sampling_defaults(folder: str) -> dict[str, Any]:
    if not (path := Path(folder).expanduser() / GENERATION_CONFIG).is_file():
        raise ValueError(
            f'generation_config must be "auto", "vllm" or a folder with a {GENERATION_CONFIG}, '
            f"not {folder!r}"
        )
    return sampling_defaults(read_json(path))
