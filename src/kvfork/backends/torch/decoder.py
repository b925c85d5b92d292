"""Runs a spec in PyTorch operators."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.base import AttentionParams, Backend
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.models.spec import AttentionSpec, LayerSpec, LinearSpec, ModelSpec, NormSpec

WIDENED_VALUES = 1 << 20  # Of a weight matrix at a time: few enough to stay in cache.


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight.is_cpu and weight.dtype != torch.float32:  # 16-bit products are slow there.
            x, parts = x.float(), weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
            out = torch.cat([functional.linear(x, part.float()) for part in parts], 1)
            return out if bias is None else out + bias
        return functional.linear(x.to(weight.dtype), weight, bias)


@dataclass(frozen=True)
class _LayerProducts:
    qkv: _Linear
    output: _Linear
    gate_up: _Linear
    down: _Linear


class TorchDecoder:
    """The residual stream, norms and rotations are float32, whatever the weights are."""

    def __init__(self, spec: ModelSpec, backend: Backend) -> None:
        self._spec = spec
        self._backend = backend
        self._weights = {
            part.weight: torch.empty(part.size, dtype=torch.float32, device=backend.device)
            for part in spec.parts()
            if isinstance(part, NormSpec)
        }
        self._embedding = self._allocate(spec.embedding)
        self._head = self._embedding if spec.tied else self._allocate(spec.head)
        self._products = [self._allocate_layer(layer) for layer in spec.layers]
        rotary = uniform("their rotation", (layer.attention.rotary for layer in spec.layers))
        self._frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32).to(backend.device)
        self._rotary_scale = rotary.scale
        self._final = torch.empty(0)

    @torch.inference_mode()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self._weights[name].copy_(tensor)  # In place, since CUDA graphs hold the addresses.

    def forward(self, batch: Batch) -> None:
        self._backend.prepare(batch)
        parts = batch.tokens, batch.positions(), batch.output_rows()
        joined = upload(np.concatenate(parts), self._backend.device)
        self._final = self._decode(*joined.split([len(part) for part in parts]))

    def logits(self, first: int, count: int) -> Tensor:
        return self._head(self._final[first : first + count])

    def _allocate_layer(self, layer: LayerSpec) -> _LayerProducts:
        attention, mlp = layer.attention, layer.mlp
        return _LayerProducts(
            qkv=self._allocate(attention.query, attention.key, attention.value),
            output=self._allocate(attention.output),
            gate_up=self._allocate(mlp.gate, mlp.up),
            down=self._allocate(mlp.down),
        )

    def _allocate(self, *parts: LinearSpec) -> _Linear:
        """Projections of one input are stored end to end, and are one product."""
        rows, backend = [part.outputs for part in parts], self._backend
        shape = sum(rows), parts[0].inputs
        weight, bias = torch.empty(shape, dtype=backend.shape.dtype, device=backend.device), None
        self._weights |= zip((part.weight for part in parts), weight.split(rows), strict=True)
        if any(part.bias for part in parts):
            bias = weight.new_zeros(len(weight))
            pieces = zip(parts, bias.split(rows), strict=True)
            self._weights |= {part.bias: piece for part, piece in pieces if part.bias}
        return _Linear(weight, bias)

    def _decode(self, tokens: Tensor, positions: Tensor, outputs: Tensor | None = None) -> Tensor:
        """The final states of the rows `outputs`, or of all."""
        layers = self._spec.layers
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        x, added = self._embedding.weight.index_select(0, tokens).float(), None
        for index, (layer, products) in enumerate(zip(layers, self._products, strict=True)):
            qkv = products.qkv(self._norm(x, layer.attention_norm, added))
            added = products.output(self._attend(index, layer.attention, qkv, cos, sin))
            if index == len(layers) - 1 and outputs is not None:
                x, added = x.index_select(0, outputs), added.index_select(0, outputs)
            normed = self._norm(x, layer.mlp_norm, added)
            added = products.down(self._activate(products.gate_up(normed)))
        return self._norm(x, self._spec.norm, added)

    def _attend(
        self, layer: int, spec: AttentionSpec, qkv: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        qkv = qkv.unflatten(1, (-1, spec.head_size))
        q, k = self._rotate(qkv[:, : -spec.kv_heads], spec, cos, sin)
        params = AttentionParams(spec.head_size**-0.5, spec.window)
        return self._backend.attend(layer, q, k, qkv[:, -spec.kv_heads :], params).flatten(1)

    def _norm(self, x: Tensor, norm: NormSpec, added: Tensor | None = None) -> Tensor:
        """`added` goes into `x` first, in place."""
        if added is not None:
            x += added
        weight = self._weights[norm.weight]
        return functional.rms_norm(x.float(), x.shape[-1:], weight, norm.epsilon)

    def _rotate(
        self, qk: Tensor, spec: AttentionSpec, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Norm and rotate the heads of the queries and the keys. It may overwrite them."""

        def rotate(x: Tensor, norm: NormSpec | None) -> Tensor:
            a, b = (self._norm(x, norm) if norm else x).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        q, k = qk[:, : spec.heads], qk[:, spec.heads :]
        return rotate(q, spec.query_norm), rotate(k, spec.key_norm)

    def _activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return functional.silu(gate.float()) * up
