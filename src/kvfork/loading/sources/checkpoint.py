"""A model as transformers saves it: a config, a tokenizer, and weights in one file or several."""

import glob
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.loading.gguf.paths import models_among
from kvfork.loading.quantised.matrices import part_of
from kvfork.loading.sources.stream import stream
from kvfork.loading.weights.base import SpecWeights, eos_in
from kvfork.loading.weights.checks import check_unquantised, quantization_config
from kvfork.loading.weights.mapped import Format, MappedTensors
from kvfork.loading.weights.names import Names
from kvfork.loading.weights.pytorch_bin import PYTORCH_BIN
from kvfork.loading.weights.repository import (
    CONFIG,
    GENERATION_CONFIG,
    Repository,
    read_json,
    reading,
)
from kvfork.loading.weights.safetensors import SAFETENSORS
from kvfork.loading.weights.tokenizer import read_tokenizer
from kvfork.loading.weights.update import WeightParts
from kvfork.models.classifier import architecture_of
from kvfork.models.lora import Adapter
from kvfork.models.schemes import Quantisation
from kvfork.models.spec import ModelSpec

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel

_INDEX = ".index.json"


def quantisation_of(config: PreTrainedConfig) -> Quantisation | None:
    return Quantisation.of(given) if (given := quantization_config(config)) else None


class Checkpoint:
    """Weights are fetched only when they are asked for."""

    model_class: type | None = None
    spec: ModelSpec | None = None

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        if not repository.has(CONFIG):
            raise ValueError(f"{repository} has no {CONFIG}{self._gguf_hint()}")
        with reading(repository.folder / CONFIG):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                repository.folder, trust_remote_code=False
            )
        self.architecture = architecture_of(vars(self.config))

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return read_tokenizer(self._repository)

    def eos_token_ids(self) -> frozenset[int]:
        ids = self.generation_config().get("eos_token_id")
        with reading(self._repository.folder / GENERATION_CONFIG):
            return eos_in(ids, self.config)

    def generation_config(self) -> dict[str, Any]:
        path = self._repository.folder / GENERATION_CONFIG
        return read_json(path) if path.is_file() else {}

    def suppressed_token_ids(self) -> frozenset[int]:
        return frozenset()

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        names = Names(spec)

        def wanted(name: str) -> bool:
            return names.own((part_of(name, names) or [name])[0]) is not None

        return stream(spec, names, self._tensors(wanted), quantisation_of(self.config))

    def for_fallback(self, model_class: Any) -> "LiveModel":
        from kvfork.loading.weights.live import LiveModel

        return LiveModel(self.build(model_class))

    def parts(self, adapter: Adapter | None = None) -> WeightParts:
        """For a model that is running."""
        check_unquantised(self.config, "new weights", "give them in 16 or 32 bits")
        return WeightParts(self._tensors(lambda name: True), adapter, True, self.config)

    def build(self, model_class: Any, replaced: Collection[str] = (), **settings: Any) -> Any:
        """As transformers loads it, which knows each architecture's older tensor names.

        The caller brings the tensors that are `replaced`, so the files need not have them.
        """
        check_unquantised(
            self.config,
            "the transformers fallback, or under a saved adapter",
            "use a checkpoint in 16 or 32 bits, or load_lora on a native family",
        )
        tensors = dict(self._tensors(lambda name: True))
        # It draws random numbers for what is missing.
        with reading(f"the weights of {self._repository}"), torch.random.fork_rng([]):
            config = model_class.config_class.from_pretrained(self._repository.folder, **settings)
            # Given the folder, it would apply a PEFT adapter there and report only on that.
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype="auto",
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        # transformers has filled these with random numbers.
        if missing := [name for name in report["missing_keys"] if name not in replaced]:
            raise ValueError(f"the checkpoint has no tensor {min(missing)}")
        if misshapen := [one for one in report["mismatched_keys"] if one[0] not in replaced]:
            name, stored, wanted = min(misshapen)
            raise ValueError(f"{name} has shape {tuple(stored)}; the config says {tuple(wanted)}")
        return model

    def find_weights(self) -> tuple[Format, str] | None:
        """The file that holds or lists them, in transformers' order of preference."""
        choices = [
            (kind, kind.file + end) for kind in (SAFETENSORS, PYTORCH_BIN) for end in ("", _INDEX)
        ]
        if named := getattr(self.config, "transformers_weights", None):
            choices = [(SAFETENSORS, named)]
        for kind, name in choices:
            self._repository.fetch(glob.escape(name))
            if self._repository.has(name):
                return kind, name
        return None

    def _gguf_hint(self) -> str:
        repository = self._repository
        if not (models := models_among(repository.files())):
            return ""
        how = f"its type, as in {repository.name}:Q4_K_M" if repository.on_hub else "its path"
        return f". For a GGUF file, give {how}. There are {', '.join(models)}"

    def _tensors(self, wanted: Callable[[str], bool]) -> MappedTensors:
        """A shard with no tensor that is wanted is neither fetched nor opened."""
        repository = self._repository
        if not (found := self.find_weights()):
            raise ValueError(
                f"{repository} has no {SAFETENSORS.file} or {PYTORCH_BIN.file}{self._gguf_hint()}"
            )
        kind, name = found
        files = [name]
        if name.endswith(_INDEX):
            index = read_json(repository.folder / name)
            with reading(repository.folder / name):
                files = sorted({file for one, file in index["weight_map"].items() if wanted(one)})
            repository.fetch(*map(glob.escape, files))
        for file in files:
            if not repository.has(file):
                raise ValueError(f"{repository} has no {file}")
        return MappedTensors(kind, (repository.folder / file for file in files))
