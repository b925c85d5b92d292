"""The head that a reward model has in place of one for logits, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from kvfork.arguments.checks import integer
from kvfork.models.spec import LinearSpec, ModelSpec, Weight

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
_MAX_LABELS = 1 << 20
# Classes that come with their checkpoints, and how many labels their heads of two layers have.
_TWO_LAYERS = {"Qwen2ForRewardModel": 1, "Qwen2ForProcessRewardModel": 2}


@dataclass(frozen=True)
class ClassifierSpec:
    layers: tuple[LinearSpec, ...]  # After the final norm, in float32, with a ReLU between two.
    labels: tuple[str, ...]
    padding: int | None = None  # A sequence is read at its last token that is not this one.
    problem_type: str | None = None  # As in transformers' config.

    def read_length(self, length: int, backwards: Iterable[int]) -> int:
        """How many of a sequence's tokens count. Padding alone is read at its first."""
        return max(1, length - sum(1 for _ in takewhile(lambda t: t == self.padding, backwards)))

    def on(self, spec: ModelSpec) -> ModelSpec:
        """Some checkpoints still have the head that their base model had."""
        unused = (*spec.unused, r"(^|\.)lm_head\.")
        return replace(spec, head=None, tied=False, classifier=self.layers, unused=unused)


def classifies(architecture: str) -> bool:
    """Of the name of a model's class."""
    return any(part in architecture for part in (SEQUENCE, TOKEN, "RewardModel"))


def architecture_of(values: Mapping[str, Any]) -> str:
    """The class that saved a config.json, or nothing."""
    names = values.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def classifier_of(architecture: str, values: Mapping[str, Any]) -> ClassifierSpec | None:
    """From a config.json. None for a model that generates text."""
    if not classifies(architecture):
        return None
    if not (architecture.endswith((SEQUENCE, TOKEN)) or architecture in _TWO_LAYERS):
        raise ValueError(
            f"the head of {architecture} is not supported: kvfork runs those of ...{SEQUENCE}, "
            f"...{TOKEN}, {' and '.join(_TWO_LAYERS)}"
        )
    text = values.get("text_config") or values
    names = {int(index): str(name) for index, name in (values.get("id2label") or {}).items()}
    count = _TWO_LAYERS.get(architecture) or len(names) or values.get("num_labels", 2)
    count = integer("num_labels", count, 1, _MAX_LABELS)
    labels = tuple(names.get(index, f"LABEL_{index}") for index in range(count))
    # Only a native family needs the size: the fallback goes by the tensors that its class has.
    hidden, layers = text.get("hidden_size", 0), tuple[LinearSpec, ...]()
    if architecture in _TWO_LAYERS:
        layers = head_layer("score.0", hidden, hidden), head_layer("score.2", count, hidden)
    else:
        biased = architecture.endswith(TOKEN) and values.get("token_classification_bias", True)
        layers = (head_layer("score", count, hidden, biased),)
    padding = text.get("pad_token_id") if architecture.endswith(SEQUENCE) else None
    return ClassifierSpec(layers, labels, padding, values.get("problem_type"))


def head_layer(name: str, outputs: int, inputs: int, bias: bool = True) -> LinearSpec:
    """Its weight counts as no `matrix`, so nothing rounds or quantises it."""
    weight = Weight(f"{name}.weight", (outputs, inputs))
    return LinearSpec(weight, Weight(f"{name}.bias", (outputs,)) if bias else None)
