"""A saved PEFT adapter, on the base model that lies beside it or that it names."""

import re
from copy import deepcopy
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedTokenizerBase

from kvfork.loading.sources.checkpoint import Checkpoint
from kvfork.loading.sources.lora_folder import adapter_tensors
from kvfork.loading.weights.base import SpecWeights
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.repository import CONFIG, PEFT_CONFIG, Repository, read_json, reading
from kvfork.loading.weights.tokenizer import read_tokenizer
from kvfork.models.classifier import SEQUENCE, TOKEN, classifies
from kvfork.models.families import WRAPPERS
from kvfork.models.spec import ModelSpec

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel

_EMBEDDING = re.compile(
    r"\.(embed_tokens|lm_head|wte|embed_in|embed_out)(\.base_layer|\.token_adapter)*\.weight$"
)
_HEAD = re.compile(r"base_model\.model\.((?:score|classifier)\.(weight|bias))")
_TASKS = {"SEQ_CLS": SEQUENCE, "TOKEN_CLS": TOKEN}
# The older names in a wrapper, not all of which PEFT converts.
_RENAMED = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head": "lm_head",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
}


class PeftCheckpoint:
    """transformers and PEFT build the whole model, which is then read like any live one."""

    model_class: type | None = None
    spec: ModelSpec | None = None

    def __init__(self, repository: Repository) -> None:
        if find_spec("peft") is None:
            raise ValueError(
                f"{repository} has a PEFT adapter, and peft is not installed: it comes with the "
                "extra kvfork[peft]"
            )
        self._repository = repository
        self._base = _base_of(repository)
        self._own_tokenizer = read_tokenizer(repository)
        self.config = deepcopy(self._base.config)
        text = self.config.get_text_config(decoder=True)
        self._grown = self._vocabulary_beyond(text.vocab_size)
        text.vocab_size = self._grown or text.vocab_size
        self._head = self._saved_head()
        self.architecture = self._architecture()
        for name, labels in self._head.items():
            if name.endswith("weight") and labels != self.config.num_labels:
                self.config.num_labels = labels  # No file of an adapter's names them.

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._base.tokenizer() if self._own_tokenizer is None else self._own_tokenizer

    def eos_token_ids(self) -> frozenset[int]:
        return self._base.eos_token_ids()

    def generation_config(self) -> dict[str, Any]:
        return self._base.generation_config()

    def suppressed_token_ids(self) -> frozenset[int]:
        return frozenset()

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        return self.live().for_spec(spec)

    def live(self) -> "LiveModel":
        from kvfork.loading.weights.live import class_for

        # Some wrappers have a class for the text model alone too, with other names in it.
        wrapped = any("language_model." in name for name in self._tensors())
        return self.for_fallback(class_for(self.config, self.architecture, wrapped=wrapped))

    def for_fallback(self, model_class: Any) -> "LiveModel":
        # Not transformers' `load_adapter`, which drops DoRA's magnitudes.
        from peft import PeftModel

        from kvfork.loading.weights.live import LiveModel

        labels = {name: getattr(self.config, name) for name in ("id2label", "label2id")}
        base = self._base.build(model_class, self._head, **labels)
        with reading(f"the PEFT adapter of {self._repository}"), torch.random.fork_rng([]):
            if self._grown:
                torch.default_generator.manual_seed(0)  # For rows that the adapter does not bring.
                base.resize_token_embeddings(self._grown)
            model = PeftModel.from_pretrained(
                base,
                self._repository.folder,
                key_mapping=self._key_mapping(base.config.model_type),
                torch_device="cpu",
                strict_adapter_check="error",
            )
        return LiveModel(model)

    def _saved_head(self) -> dict[str, int]:
        """The tensors of a classification head in `modules_to_save`, with their outputs."""
        tensors = self._tensors()
        found = {name: _HEAD.fullmatch(name) for name in tensors}
        return {match[1]: len(tensors[name]) for name, match in found.items() if match}

    def _architecture(self) -> str:
        """With no task, PEFT notes the class that it was given."""
        settings = read_json(self._repository.folder / PEFT_CONFIG)
        noted = str((settings.get("auto_mapping") or {}).get("base_model_class"))
        names = _TASKS.get(str(settings.get("task_type")), ""), noted, self._base.architecture
        return next(filter(classifies, names), SEQUENCE if self._head else "")

    def _key_mapping(self, model_type: str) -> dict[str, str]:
        if not all(name.startswith("base_model.") for name in self._tensors()):
            return {}  # PEFT maps no others.
        # It saves a trained, resized embedding twice, and on loading knows only the shorter name.
        return {
            rf"^{re.escape(old)}(.*?)(?:\.modules_to_save)?(\.\w+)$": rf"{new}\1\2"
            for old, new in ((_RENAMED if model_type in WRAPPERS else {}) | {"": ""}).items()
        }

    def _vocabulary_beyond(self, base: int) -> int | None:
        """Its size, if training changed that. Saved embeddings say it best: they may be padded."""
        tensors = self._tensors()
        saved = [len(tensors[name]) for name in tensors if _EMBEDDING.search(name)]
        own = 0 if self._own_tokenizer is None else len(self._own_tokenizer)
        size = saved[0] if saved else max(base, own)
        return None if size == base else size

    def _tensors(self) -> MappedTensors:
        return adapter_tensors(self._repository)


def _base_of(repository: Repository) -> Checkpoint:
    """As in transformers, only a folder has its own base. Some trainers leave a bare config."""
    settings = read_json(repository.folder / PEFT_CONFIG)
    name = settings.get("base_model_name_or_path")
    if repository.has(CONFIG) and not (name and repository.on_hub):
        own = Checkpoint(repository)
        if not name or own.find_weights():
            return own
    if not name or not isinstance(name, str):
        raise ValueError(f"{repository} has a PEFT adapter with no base_model_name_or_path")
    role = "the adapter's base model"
    return Checkpoint(Repository(name, settings.get("revision"), role, hub=repository.hub))
