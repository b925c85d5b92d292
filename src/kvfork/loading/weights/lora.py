"""Checks a LoRA against a running model, and finds each of its matrices there."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from kvfork.loading.weights.checks import whole
from kvfork.loading.weights.names import Names, Naming
from kvfork.models.lora import MAX_LORA_RANK, Adapter, Factors, Placed, adaptable
from kvfork.models.pieces import select
from kvfork.models.spec import DeltaRuleSpec, ModelSpec, Weight

# Settings of PEFT's `LoraConfig` under which an adapter is more than y += scale * b @ (a @ x).
_BEYOND_LOW_RANK = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
    "modules_to_save", "target_parameters", "trainable_token_indices", "use_bdlora", "use_dora",
    "use_qalora",
)  # fmt: skip
# The other ways to begin change the base model's weights too.
_PLAIN_BEGINNINGS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
CHECKPOINTED = "._checkpoint_wrapped_module"  # What activation checkpointing adds to names.
_MOST_SQUARES = 6e4**2  # Of one factor, so that float16 holds each of its values.


class NotLowRankError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"an adapter with {what} cannot run unmerged: make an LLM of its own from it"
        )


def check_low_rank(settings: Mapping[str, Any]) -> None:
    """Of a PEFT config."""
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise NotLowRankError(f"peft_type {getattr(kind, 'value', kind)}")
    for name in _BEYOND_LOW_RANK:
        if settings.get(name):
            raise NotLowRankError(name)
    if (bias := settings.get("bias", "none")) != "none":
        raise NotLowRankError(f"bias={bias!r}")
    if str(begun := settings.get("init_lora_weights", True)).lower() not in _PLAIN_BEGINNINGS:
        raise NotLowRankError(f"init_lora_weights={begun!r}")


def head_of(model: Any) -> Any:
    """What gives a transformers model's logits, of tokens or of labels. It takes no LoRA."""
    heads = (model._modules.get(name) for name in ("score", "classifier"))
    return next(filter(None, heads), None) or model.get_output_embeddings()


def matrix_shape(name: str, module: Any) -> tuple[int, int] | None:
    """The outputs and inputs of a linear layer that every token meets."""
    if ".experts." in name:
        return None
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if type(module).__name__ == "Conv1D" else None


class Target(NamedTuple):
    key: Weight | str  # As the model's `set_adapter` knows it.
    shape: tuple[int, ...]  # Of the tensor that an adapter names.
    outputs: tuple[range, ...] = ()  # Those that it has of that tensor's, if not all.


class CheckedAdapter(NamedTuple):
    """In float32 on the host, by the model's own names."""

    factors: Adapter
    digests: dict[str, bytes]

    @property
    def digest(self) -> str:
        listed = b"".join(name.encode() + one for name, one in sorted(self.digests.items()))
        return xxh3_128(listed).hexdigest() if listed else ""

    def copied(self, spare: "CheckedAdapter") -> "CheckedAdapter":
        """Into the tensors of `spare` where they fit, since new memory costs more than the copy."""
        copies = Adapter()
        for name, (a, b, scale) in self.factors.items():
            room = spare.factors.get(name)
            if not room or room.a.shape != a.shape:
                with torch.inference_mode(False):
                    room = Factors(torch.empty_like(a), torch.empty_like(b))
            copies[name] = Factors(room.a.copy_(a), room.b.copy_(b), scale)
        return CheckedAdapter(copies, self.digests)

    def without(self, names: set[str]) -> "CheckedAdapter":
        kept = [name for name in self.factors if name not in names]
        factors, digests = self
        return CheckedAdapter({k: factors[k] for k in kept}, {k: digests[k] for k in kept})


NO_ADAPTER = CheckedAdapter({}, {})


@dataclass(frozen=True)
class LoraTargets:
    names: Naming
    targets: Mapping[str, list[Target]]

    @classmethod
    def of(cls, spec: ModelSpec, named: ModelSpec) -> "LoraTargets":
        """`named` is the same model under transformers' names."""
        targets, reordered = defaultdict[str, list[Target]](list), set[object]()
        for mixer in (layer.mixer for layer in spec.layers):
            if isinstance(mixer, DeltaRuleSpec) and mixer.tiled:
                reordered.update(adaptable(mixer) if mixer.value_heads > mixer.key_heads else ())
        for own, theirs in zip(adaptable(spec), adaptable(named), strict=True):
            if own not in reordered:
                weight = theirs.weight
                targets[weight.name].append(Target(own.weight, weight.stored, weight.runs))
        return cls(Names(named), dict(targets))

    def check(self, adapter: Adapter) -> CheckedAdapter:
        """It may refer to the tensors that it was given."""
        checked = CheckedAdapter({}, {})
        for name, (a, b, scale) in adapter.items():
            if (place := self.names.place(name)) is None:
                continue
            if place.name not in self.targets:
                raise ValueError(
                    f"the LoRA has factors for {name}, which takes none here: it must be a linear "
                    "layer of this model, and no embedding, head or expert"
                )
            _check_shapes(name, a, b, self.targets[place.name][0].shape)
            a, b = (whole(one).to("cpu", torch.float32).contiguous() for one in (a, b))
            checked.factors[place.name] = Factors(a, b, float(scale))
            checked.digests[place.name] = _digest(name, a.numpy(), b.numpy(), float(scale))
        return checked

    def place(self, adapter: CheckedAdapter) -> Placed:
        placed = {}
        for name, factors in adapter.factors.items():
            for key, _, rows in self.targets[name]:
                b = select(factors.b, rows, 0).contiguous() if rows else factors.b
                placed[key] = Factors(factors.a, b, factors.scale)
        return placed


def _check_shapes(name: str, a: Tensor, b: Tensor, shape: tuple[int, ...]) -> None:
    if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] and (len(b), a.shape[1]) == shape):
        raise ValueError(
            f"the LoRA of {name} has A {tuple(a.shape)} and B {tuple(b.shape)}, which do not fit "
            f"{shape}: it may be for another model"
        )
    if not 0 < len(a) <= MAX_LORA_RANK:
        raise ValueError(f"the LoRA of {name} has rank {len(a)}; the limit is {MAX_LORA_RANK}")
    if a.is_meta or b.is_meta:
        raise ValueError(f"the LoRA of {name} is on the meta device: load it")
    if not (a.is_floating_point() and b.is_floating_point()):
        raise ValueError(f"the LoRA of {name} is in {a.dtype} and {b.dtype}, and must be floats")


def _digest(name: str, a: np.ndarray, b: np.ndarray, scale: float) -> bytes:
    """In a tile of several adapters, one that is not finite would spoil the others' rows too."""
    hashing = xxh3_128(repr((a.shape, scale)).encode())
    for values, factor in (a, 1.0), (b, scale):
        flat = values.reshape(-1)
        with np.errstate(all="ignore"):
            if not float(flat @ flat) * factor * factor < _MOST_SQUARES:
                raise ValueError(f"the LoRA of {name} is not finite, or far too large")
        hashing.update(flat.data)
    return hashing.digest()
