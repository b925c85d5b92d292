"""A spec's weights on a device. A load keeps their addresses, which CUDA graphs hold."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.torch.lora import AdapterStore, LowRanks
from kvfork.backends.torch.storages import Storages
from kvfork.models.pieces import Piece, parts_of
from kvfork.models.spec import Activation, LinearSpec, ModelSpec, NormSpec, Weight

WIDENED_VALUES = 1 << 20  # Of a weight matrix at a time: few enough to stay in cache.


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [output, input], or [expert, output, input]
    bias: Tensor | None
    activation: Activation | None = None  # Joins the first half of the outputs with the second.
    logits: bool = False  # Its outputs go into a softmax, so a backend may keep all their bits.
    lora: LowRanks | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """In PyTorch, and without the activation."""
        weight, bias = self.weight, self.bias
        if weight.is_cpu and weight.dtype != torch.float32:  # 16-bit products are slow there.
            x, parts = x.float(), weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
            out = torch.cat([functional.linear(x, part.float()) for part in parts], 1)
            return out if bias is None else out + bias
        return functional.linear(x.to(weight.dtype), weight, bias)

    def of_expert(self, expert: int) -> "Linear":
        return Linear(self.weight[expert], None if self.bias is None else self.bias[expert])

    def embed(self, tokens: Tensor, scale: float) -> Tensor:
        rows = self.weight.index_select(0, tokens).float()
        return rows if scale == 1 else rows * scale


@dataclass(frozen=True, eq=False)
class Norm:
    gain: Tensor  # The weight, with its offset and scale.
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.gain, self.epsilon)


class Weights:
    """Each part of a decoder asks for its own, and `load` fills them. Decoders may share them."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        self._spec, self._dtype, self._device = spec, dtype, device
        self._tensors = defaultdict[Weight, list[Tensor]](list)
        self._norms = defaultdict[Weight | None, dict[NormSpec, Norm]](dict)
        self._linears: dict[tuple[LinearSpec, ...], Linear] = {}
        self._vectors: dict[Weight, Tensor] = {}
        self.products: dict[tuple[LinearSpec, ...], Linear] = {}  # All but the embeddings.
        self.adapters, self.storages = AdapterStore(dtype, device), Storages()

    @torch.inference_mode()
    def load(self, pieces: Iterable[Piece]) -> None:
        self.storages.restore()
        for weight, first, tensor in parts_of(self._spec, pieces):
            for target in self._tensors[weight]:
                target[first : first + len(tensor)].copy_(tensor)
            for spec, norm in self._norms[weight].items():
                norm.gain.copy_(tensor).add_(spec.offset).mul_(spec.scale)

    def release(self) -> None:
        self.storages.release(linear.weight for linear in self._linears.values())

    def linear(
        self, *specs: LinearSpec | None, activation: Activation | None = None, logits: bool = False
    ) -> Linear:
        """Projections of one input are stored end to end, and are one product."""
        parts = tuple(filter(None, specs))
        self.products[parts] = replace(self.embedding(*parts), activation=activation, logits=logits)
        return self.products[parts]

    def embedding(self, *parts: LinearSpec) -> Linear:
        if parts not in self._linears:
            self._linears[parts] = self._linear(parts)
        return self._linears[parts]

    def _linear(self, parts: tuple[LinearSpec, ...]) -> Linear:
        rows, (*experts, _, inputs) = [part.outputs for part in parts], parts[0].weight.shape
        weight = torch.empty((*experts, sum(rows), inputs), dtype=self._dtype, device=self._device)
        for part, target in zip(parts, weight.split(rows, -2), strict=True):
            self._tensors[part.weight].append(target)
        lora = self.adapters.product({part.weight: part.outputs for part in parts}, inputs)
        if not any(part.bias for part in parts):
            return Linear(weight, None, lora=lora)
        bias = weight.new_zeros(weight.shape[:-1])
        for part, target in zip(parts, bias.split(rows, -1), strict=True):
            if part.bias:
                self._tensors[part.bias].append(target)
        return Linear(weight, bias, lora=lora)

    def optional_norm(self, spec: NormSpec | None) -> Norm | None:
        return self.norm(spec) if spec else None

    def norm(self, spec: NormSpec) -> Norm:
        """Equal specs get one object, so that a layer can tell that they have one result."""
        gain = torch.full((spec.size,), spec.scale, dtype=torch.float32, device=self._device)
        return self._norms[spec.weight].setdefault(spec, Norm(gain, spec.epsilon))

    def vector(self, weight: Weight) -> Tensor:
        if weight not in self._vectors:
            tensor = torch.empty(weight.shape, dtype=torch.float32, device=self._device)
            self._tensors[weight].append(self._vectors.setdefault(weight, tensor))
        return self._vectors[weight]
