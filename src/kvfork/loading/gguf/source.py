"""A model in llama.cpp's format. models/gguf/ makes sense of its header."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.loading.gguf.header import blaming
from kvfork.loading.gguf.model import GgufModel
from kvfork.loading.gguf.paths import choose, on_hub
from kvfork.loading.gguf.reader import FLOAT_TYPES, StoredTensor
from kvfork.loading.gguf.tensors import Changes, Heads
from kvfork.loading.gguf.tokenizer import Vocabulary
from kvfork.loading.weights.base import SpecWeights
from kvfork.loading.weights.mapped import PIECE_BYTES
from kvfork.loading.weights.repository import DEFAULT_HUB, Hub, Repository
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufFile:
    architecture = ""
    model_class: type | None = None

    def __init__(self, name: str, revision: str | None, hub: Hub = DEFAULT_HUB) -> None:
        self._model = GgufModel(_locate(name, revision, hub))
        self.spec: ModelSpec | None = self._model.binding.spec
        header = self._model.header
        with blaming(header.path):
            self._vocabulary = Vocabulary(header, self.spec.vocab)
            # The header gives the spec. This only tells the file's settings from another's.
            own = header.settings(f"{header.architecture}.").everything()
            self.config = PreTrainedConfig()
            self.config.gguf = own

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        with blaming(self._model.header.path):
            return self._vocabulary.tokenizer()

    def eos_token_ids(self) -> frozenset[int]:
        return self._vocabulary.ends

    def generation_config(self) -> dict[str, Any]:
        given = self._model.header.settings("general.sampling.")
        values = {name: given.get(key) for key, name in _SAMPLING.items() if key in given}
        # The file has 0.6 in float32, and a seed draws by the number that was meant.
        return {k: round(v, 6) if isinstance(v, float) else v for k, v in values.items()}

    def suppressed_token_ids(self) -> frozenset[int]:
        return self._vocabulary.suppressed

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        dtype = getattr(torch, self._model.binding.dtype)
        return SpecWeights(spec, self._pieces(spec), dtype, "a GGUF file", self._model.named)

    def for_fallback(self, model_class: Any) -> NoReturn:
        raise NotImplementedError("a GGUF file always has a spec")

    def _pieces(self, spec: ModelSpec) -> Iterator[Piece]:
        tensors = self._model.header.tensors
        for name in sorted(
            spec.weights, key=lambda name: (tensors[name].path, tensors[name].offset)
        ):
            weight = spec.weights[name][0]
            tensor = replace(tensors[name], shape=weight.stored)
            changes = self._model.binding.changes.get(name, Changes())
            if weight.matrix and not changes.interleaved:
                count = max(1, PIECE_BYTES * tensor.shape[0] // tensor.nbytes)
                for first in range(0, tensor.shape[0], count):
                    yield Piece(name, _read(tensor, first, count), first)
                continue
            values = _read(tensor)
            for heads in changes.interleaved:
                _separate_pairs(values, heads)
            if changes.negated_exp:
                values = values.double().neg().log().float()
            yield Piece(name, values.float() - changes.added if changes.added else values)


def _locate(name: str, revision: str | None, hub: Hub) -> Path:
    if not (found := on_hub(name)):
        if revision is not None:
            raise ValueError(f"revision is for a hub id, but {name!r} is a file")
        return Path(name).expanduser().absolute()
    repository = Repository(found[0], revision, configs=False, hub=hub)
    files = choose(repository.files(), found[1], str(repository))
    repository.fetch(*map(glob.escape, files))
    return repository.folder / files[0]


def _read(tensor: StoredTensor, first: int = 0, count: int | None = None) -> Tensor:
    """Floats, or else blocks."""
    data = torch.from_numpy(tensor.read(first, count))
    if tensor.type in FLOAT_TYPES:
        return data.view(getattr(torch, FLOAT_TYPES[tensor.type])).view(-1, *tensor.shape[1:])
    return data.view(len(data), *tensor.shape[1:-1], -1)


def _separate_pairs(values: Tensor, heads: Heads) -> None:
    rows = values[heads.first :][: heads.heads * heads.size]
    order = np.r_[0 : heads.size : 2, 1 : heads.size : 2].tolist()
    for head in rows.split(heads.size):
        head.copy_(head[order])
