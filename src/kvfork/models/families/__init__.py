"""The families that run in kvfork's own kernels. Each file turns a config into a spec."""

from collections.abc import Callable, Mapping

from transformers import PreTrainedConfig

from kvfork.models.families import llama, mistral, qwen2, qwen3
from kvfork.models.spec import ModelSpec

# By `model_type`. Each raises a ValueError at a setting that its spec would not run exactly.
FAMILIES: Mapping[str, Callable[[PreTrainedConfig], ModelSpec]] = {
    "llama": llama.spec,
    "mistral": mistral.spec,
    "qwen2": qwen2.spec,
    "qwen3": qwen3.spec,
}


def spec_of(config: PreTrainedConfig) -> ModelSpec | None:
    """None leaves the model to the adapter, which runs it or says why not."""
    family = FAMILIES.get(config.model_type)
    try:
        return family(config) if family else None
    except ValueError:
        return None
