"""All that reaches a model's logits, beside its tensors.

Nothing lists the settings that count. A setting counts unless it is known not to, so one that a
later transformers adds is noticed too.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig

from kvfork.models.families import HARMLESS

# The tensors show whether a head is tied, and the rest says where they came from.
_ELSEWHERE = (
    "tie_word_embeddings", "_name_or_path", "transformers_weights", "gradient_checkpointing",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]  # As JSON has them, under dotted names. None is left out.
    version: str = transformers.__version__  # That of the library which spelt them.

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Settings":
        text = json.dumps(config.get_text_config(decoder=True).to_dict(), default=str)
        return cls(dict(sorted(_flattened(json.loads(text)))))

    def difference(self, ours: "Settings") -> str | None:
        """The first, for a message."""
        for name in dict.fromkeys(["model_type", *self.values, *ours.values]):
            pair = self.values.get(name), ours.values.get(name)
            # Another version of transformers may add a setting, or respell one that is no number.
            numbers = all(isinstance(value, int | float) for value in pair)
            if pair[0] != pair[1] and (numbers or self.version == ours.version):
                return f"{name} {pair[0]!r:.200}, not {pair[1]!r:.200}"
        return None


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if value is None or name in _ELSEWHERE or HARMLESS.fullmatch(name):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
