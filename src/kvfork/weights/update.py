"""Checks new weights for a running model, before any is written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from kvfork.weights.checks import check_tensor, equal
from kvfork.weights.names import Names

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# What changes a model's results and shows in no tensor's shape.
_SETTINGS = (
    "model_type", "num_attention_heads", "hidden_act", "hidden_activation", "activation_function",
    "rms_norm_eps", "rope_parameters", "sliding_window", "layer_types", "num_experts_per_tok",
    "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar", "norm_eps",
    "norm_topk_prob", "top_k_experts", "swiglu_alpha", "swiglu_limit", "no_rope_layers",
    "num_kv_shared_layers", "use_bidirectional_attention",
)  # fmt: skip


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    values = config.get_text_config(decoder=True).to_dict()
    return {name: values.get(name) for name in _SETTINGS}


@dataclass(frozen=True)
class WeightUpdate:
    """Checked weights. `sources` gives, for each of the model's names, its name in `tensors`."""

    tensors: Mapping[str, Tensor]
    sources: Mapping[str, str]


@dataclass(frozen=True)
class WeightChecker:
    """What the running model was loaded with."""

    shapes: Mapping[str, tuple[int, ...]]
    ties: Mapping[str, str]  # Other names of tensors in `shapes`.
    settings: Mapping[str, Any]
    names: Names | None = None  # Of a tuned model, whose tensors may come under other names.
    fixed: str | None = None  # As in `SpecWeights`.

    def check(self, weights: nn.Module | NamedTensors) -> WeightUpdate:
        """A model must have every tensor; named tensors may be any of them."""
        if self.fixed:
            raise ValueError(
                f"load_weights cannot replace the weights of {self.fixed}: make the LLM from a "
                "checkpoint in 16 or 32 bits, perhaps with quantization='int8' or 'int4'"
            )
        if not isinstance(weights, nn.Module):
            tensors = _as_dict(weights)
            return self._match(tensors, tensors)
        from kvfork.weights.live import LiveModel

        live = LiveModel(weights)
        for name, value in settings_of(live.config).items():
            if value != self.settings[name]:
                raise ValueError(f"the model has {name} {value!r}, not {self.settings[name]!r}")
        update = self._match(live, live.stored)
        for name in self.shapes:
            if name not in update.sources:
                raise ValueError(f"the model has no tensor {name}")
        return update

    def _match(self, tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> WeightUpdate:
        sources: dict[str, str] = {}
        for name, tensor in stored.items():
            own = (self.names and self.names.own(str(name))) or name
            target = self.ties.get(own, own)
            if target not in self.shapes:
                if self.names and self.names.unused(str(name)):
                    continue
                peft = str(name).startswith("base_model.") or "lora_" in str(name)
                hint = ": for a PEFT adapter, pass the model itself" if peft else ""
                raise ValueError(f"unknown tensor name {name!r}{hint}")
            check_tensor(name, tensor, self.shapes[target])
            other = sources.setdefault(target, name)
            if other != name and not equal(tensors[other], tensors[name]):
                raise ValueError(f"{name} and {other} differ, but are one tensor in this LLM")
        return WeightUpdate(tensors, sources)


def _as_dict(weights: Any) -> dict[str, Tensor]:
    try:
        tensors = dict(weights)
    except (TypeError, ValueError):
        raise TypeError(
            f"weights must be a model, a dict or (name, tensor) pairs, not {type(weights).__name__}"
        ) from None
    if not tensors:  # Most likely an iterator that was used before.
        raise ValueError("weights is empty")
    return tensors
