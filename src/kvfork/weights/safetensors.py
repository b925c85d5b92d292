"""A checkpoint as transformers saves it: a config, a tokenizer and safetensors files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.models.spec import ModelSpec
from kvfork.weights.base import SpecWeights, token_id_set
from kvfork.weights.checks import fit
from kvfork.weights.files import fetch, reading

if TYPE_CHECKING:
    from kvfork.weights.live import LiveModel

_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Checkpoint:
    """Weights are fetched only when they are asked for."""

    model_class: type | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = fetch(self.name, ["*.json", "*.jinja", "*.txt", "tokenizer.model"])
        path = self.folder / "config.json"
        if not path.is_file():
            raise ValueError(f"model {name!r} has no config.json")
        with reading(path):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if not any((self.folder / name).is_file() for name in _TOKENIZER_FILES):
            return None
        with reading(f"the tokenizer of {self.name}"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )
        return tokenizer

    def eos_token_ids(self) -> frozenset[int]:
        path, ids = self.folder / "generation_config.json", None
        with reading(path):
            if path.is_file():
                ids = _read_json(path).get("eos_token_id")
            if ids is None:
                ids = getattr(self.config, "eos_token_id", None)
            return token_id_set(ids)

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        names = self._weight_files()
        folder = fetch(self.name, names)
        for name in names:
            if not (folder / name).is_file():
                raise ValueError(f"model {self.name!r} has no {name}")
        tensors = _Safetensors([folder / name for name in names])
        spec = fit(spec, tensors)
        # A layer's matrix, since some checkpoints keep norms and embeddings wider.
        return SpecWeights(spec, tensors, tensors[spec.layers[0].mixer.output.weight.name].dtype)

    def for_adapter(self, model_class: Any) -> "LiveModel":
        """As transformers loads it, which knows each architecture's older tensor names."""
        from kvfork.weights.live import LiveModel

        names = self._weight_files()
        folder = fetch(self.name, names)
        if not (folder / names[0]).is_file():
            folder = fetch(self.name, ["pytorch_model*.bin"])
        with reading(f"the weights of {self.name}"):
            model, report = model_class.from_pretrained(
                folder, dtype="auto", attn_implementation="eager", output_loading_info=True
            )
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise ValueError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
        return LiveModel(model)

    def _weight_files(self) -> list[str]:
        if (self.folder / "model.safetensors").is_file() or not (self.folder / _INDEX).is_file():
            return ["model.safetensors"]
        with reading(self.folder / _INDEX):
            return sorted(set(_read_json(self.folder / _INDEX)["weight_map"].values()))


class _Safetensors(Mapping[str, torch.Tensor]):
    """Maps a file anew for each tensor, so that pages already packed do not stay resident."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with reading(path), safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self._paths[name]
        with reading(path), safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
