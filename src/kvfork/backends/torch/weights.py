"""A spec's weights on a device. A load keeps their addresses, which CUDA graphs hold."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.torch.lora import AdapterStore, LowRanks
from kvfork.backends.torch.packed import Joined, Matrix, Packed, tensors_of
from kvfork.backends.torch.storages import Storages
from kvfork.models.formats import packed_format
from kvfork.models.pieces import Piece, parts_of
from kvfork.models.spec import Activation, LinearSpec, ModelSpec, NormSpec, Weight

WIDENED_VALUES = 1 << 20  # Of a weight matrix at a time: few enough to stay in cache.


@dataclass(frozen=True)
class Linear:
    weight: Matrix  # [output, input], or [expert, output, input]
    bias: Tensor | None
    activation: Activation | None = None  # Joins the first half of the outputs with the second.
    logits: bool = False  # Its outputs go into a softmax, so a backend may keep all their bits.
    lora: LowRanks | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """In PyTorch, and without the activation."""
        return _product(x, self.weight, self.bias)

    def of_expert(self, expert: int) -> "Linear":
        return Linear(self.weight[expert], None if self.bias is None else self.bias[expert])

    def embed(self, tokens: Tensor, scale: float) -> Tensor:
        if isinstance(self.weight, Packed):
            rows = self.weight.outputs(tokens).floats()
        else:
            assert isinstance(self.weight, Tensor)
            rows = self.weight.index_select(0, tokens).float()
        return rows if scale == 1 else rows * scale


def _product(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    # 16-bit products are slow on a CPU.
    dtype = torch.float32 if x.is_cpu else weight.dtype
    if isinstance(weight, Tensor) and weight.dtype == dtype:
        return functional.linear(x.to(dtype), weight, bias)
    x = x.to(dtype)
    if isinstance(weight, Joined):
        outs = [_product(x, part) for part in weight.parts]
    elif isinstance(weight, Packed):
        x = x if weight.order is None else x.index_select(1, weight.order.int())
        outs = [functional.linear(x, part.to(dtype)) for part in weight.in_parts()]
    else:
        parts = weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
        outs = [functional.linear(x, part.to(dtype)) for part in parts]
    out = torch.cat(outs, 1)
    return out if bias is None else out + bias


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
        self._tensors = defaultdict[Weight, list[Tensor | Packed]](list)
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
                if isinstance(target, Packed):
                    target.fill(weight, first, tensor)
                else:
                    target[first : first + len(tensor)].copy_(tensor)
            for spec, norm in self._norms[weight].items():
                norm.gain.copy_(tensor).add_(spec.offset).mul_(spec.scale)

    def release(self) -> None:
        linears = self._linears.values()
        self.storages.release(one for linear in linears for one in tensors_of(linear.weight))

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
        rows, inputs = [part.outputs for part in parts], parts[0].inputs
        alike = groupby((part.weight for part in parts), lambda w: (packed_format(w), w.order))
        matrices = tuple(self._matrix(*weights) for _, weights in alike)
        weight = Joined(matrices) if matrices[1:] else matrices[0]
        lora = self.adapters.product({part.weight: part.outputs for part in parts}, inputs)
        if not any(part.bias for part in parts):
            return Linear(weight, None, lora=lora)
        bias = torch.zeros(weight.shape[:-1], dtype=self._dtype, device=self._device)
        for part, target in zip(parts, bias.split(rows, -1), strict=True):
            if part.bias:
                self._tensors[part.bias].append(target)
        return Linear(weight, bias, lora=lora)

    def _matrix(self, *weights: Weight) -> Tensor | Packed:
        *experts, _, inputs = weights[0].shape
        shape, done = (*experts, sum(one.shape[-2] for one in weights), inputs), 0
        matrix: Tensor | Packed
        if form := packed_format(weights[0]):
            order = self.vector(weights[0].order) if weights[0].order else None
            matrix = replace(Packed.empty(form, shape, self._dtype, self._device), order=order)
        else:
            matrix = torch.empty(shape, dtype=self._dtype, device=self._device)
        for weight in weights:
            own = slice(done, done := done + weight.shape[-2])
            part = matrix.outputs(own) if isinstance(matrix, Packed) else matrix[..., own, :]
            self._tensors[weight].append(part)
        return matrix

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
