"""A model's files, from a folder or the Hugging Face Hub."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Checkpoint:
    """Weights are fetched last, so that a model that cannot run is refused before they are."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self._fetch(["*.json", "*.jinja", "*.txt", "tokenizer.model"])
        path = self.folder / "config.json"
        if not path.is_file():
            raise ValueError(f"model {name!r} has no config.json")
        with _reading(path):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if not any((self.folder / name).is_file() for name in _TOKENIZER_FILES):
            return None
        with _reading(f"the tokenizer of {self.name}"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )
        return tokenizer

    def eos_token_ids(self) -> frozenset[int]:
        path, ids = self.folder / "generation_config.json", None
        with _reading(path):
            if path.is_file():
                ids = _read_json(path).get("eos_token_id")
            if ids is None:
                ids = getattr(self.config, "eos_token_id", None)
            return frozenset([ids] if isinstance(ids, int) else map(int, ids or ()))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        names = self._weight_files()
        folder = self._fetch(names)
        for name in names:
            if not (folder / name).is_file():
                raise ValueError(f"model {self.name!r} has no {name}")
        return _Safetensors([folder / name for name in names])

    def model(self, model_class: Any) -> Any:
        """As transformers loads it, which knows each architecture's older tensor names."""
        names = self._weight_files()
        folder = self._fetch(names)
        if not (folder / names[0]).is_file():
            folder = self._fetch(["pytorch_model*.bin"])
        with _reading(f"the weights of {self.name}"):
            model, report = model_class.from_pretrained(
                folder, dtype="auto", attn_implementation="eager", output_loading_info=True
            )
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise ValueError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
        return model

    def _weight_files(self) -> list[str]:
        if (self.folder / "model.safetensors").is_file() or not (self.folder / _INDEX).is_file():
            return ["model.safetensors"]
        with _reading(self.folder / _INDEX):
            return sorted(set(_read_json(self.folder / _INDEX)["weight_map"].values()))

    def _fetch(self, patterns: list[str]) -> Path:
        path = Path(self.name).expanduser()
        if self.name and path.is_dir():
            return path
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns))
        except HFValidationError:
            raise ValueError(f"model {self.name!r} is neither a folder nor a hub id") from None
        except Exception as error:  # The hub's client has errors of several families.
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"model {self.name!r} is not a folder, and the hub did not serve it: {cause}"
            ) from error


class _Safetensors(Mapping[str, torch.Tensor]):
    """Maps a file anew for each tensor, so that pages already packed do not stay resident."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _reading(path), safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self._paths[name]
        with _reading(path), safe_open(path, "pt") as file:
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


@contextmanager
def _reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Parsers raise anything at a damaged file.
        raise ValueError(f"cannot read {what}: {error}") from error
