"""Finds and reads a model's config, and sizes its cache and its weights."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from kvfork.loading.gguf.paths import choose, is_gguf, on_hub
from kvfork.models.cache import Precision
from kvfork.models.classifier import architecture_of, classifier_of
from kvfork.models.families import spec_of
from kvfork.models.spec import ModelSpec
from kvfork.planner.cache_size import FP8, PRECISIONS, CacheSize, size_of_spec
from kvfork.planner.generic import Config, guess_size
from kvfork.planner.weights import weights_of_config, weights_of_spec

_MAX_CONFIG_BYTES = 2**24


def cache_size(
    model: str | os.PathLike[str], dtype: str, devices: int, quantization: str | None = None
) -> CacheSize:
    name = os.fspath(model)
    if is_gguf(name):
        from kvfork.loading.gguf.model import GgufModel  # The `gguf` package is slow to import.

        gguf = GgufModel(_locate_gguf(name))
        weights = weights_of_spec(gguf.binding.spec, gguf.binding.dtype, quantization)
        size = _size(gguf.config, gguf.binding.spec, PRECISIONS[dtype], devices)
        return replace(size, weight_bytes=weights)
    path = _locate(name)
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a config.json: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a config.json: it holds no JSON object")
    try:
        spec, head = spec_of(config), classifier_of(architecture_of(config), config)
        spec = head.on(spec) if spec and head else spec
    except (ValueError, TypeError, AttributeError):  # Nor would the engine run it from a spec.
        spec = None
    known = weights_of_config(config, spec, quantization)
    try:
        return replace(_size(config, spec, PRECISIONS[dtype], devices), weight_bytes=known)
    except (ValueError, TypeError) as error:
        kind = config.get("model_type", "unknown")
        raise ValueError(
            f"cannot size the cache of {name} (model type {kind}): {error}. "
            "Give --kv-bytes-per-token"
        ) from None


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"no such config file or model folder: {name}")
    from huggingface_hub import hf_hub_download  # Slow to import, and seldom needed.

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors have no common base below this one.
        raise OSError(
            f"{name} is no file or folder, and its config.json could not be fetched: {error}"
        ) from None


def _locate_gguf(name: str) -> Path:
    if not (found := on_hub(name)):
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download, list_repo_files

    repository, wanted = found
    try:
        files = choose(list_repo_files(repository), wanted, repository)
        paths = [Path(hf_hub_download(repository, file)) for file in files]
    except Exception as error:
        raise OSError(f"{name} is no file, and could not be fetched: {error}") from None
    return paths[0]


def _size(config: Config, spec: ModelSpec | None, precision: Precision, devices: int) -> CacheSize:
    if spec:
        size = size_of_spec(spec, precision, devices)
    else:
        size = guess_size(config, precision, devices)
    scales = ("The scales of an 8-bit cache are not counted.",) if precision == FP8 else ()
    return replace(size, notes=size.notes + scales)
