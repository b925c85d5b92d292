"""The Llama-family decoder in PyTorch operators."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfork.runtime.backends.base import Backend, Scoring
from kvfork.runtime.batch import Batch
from kvfork.runtime.devices import upload
from kvfork.runtime.models.llama_spec import LlamaSpec

WIDENED_VALUES = 1 << 20  # Of a weight matrix at a time: few enough to stay in cache.
# Projections of one input are stored end to end, and are one product.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class TorchLlama:
    """The residual stream, norms and rotations are float32, whatever the weights are."""

    def __init__(self, spec: LlamaSpec, backend: Backend) -> None:
        self._spec = spec
        self._backend = backend
        self._weights: dict[str, Tensor] = self._allocate()
        self._frequencies = torch.tensor(spec.frequencies, dtype=torch.float32).to(backend.device)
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
        head = "model.embed_tokens" if self._spec.tied else "lm_head"
        return self._linear(self._final[first : first + count], head)

    def _allocate(self) -> dict[str, Tensor]:
        shapes, weights = self._spec.shapes(), {}

        def empty(name: str, *shape: int) -> Tensor:
            dtype = torch.float32 if name.endswith("norm.weight") else self._backend.shape.dtype
            return torch.empty(shape, dtype=dtype, device=self._backend.device)

        for name, shape in shapes.items():
            for joined, parts in JOINED.items():
                if f".{parts[0]}." in name:
                    names = [name.replace(parts[0], part) for part in parts]
                    rows = [shapes[one][0] for one in names]
                    whole = empty(name, sum(rows), *shape[1:])
                    weights[name.replace(parts[0], joined)] = whole
                    weights |= zip(names, whole.split(rows), strict=True)
            if name not in weights:
                weights[name] = empty(name, *shape)
        return weights

    def _decode(self, tokens: Tensor, positions: Tensor, outputs: Tensor | None = None) -> Tensor:
        """The final states of the rows `outputs`, or of all."""
        spec = self._spec
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * spec.rotary_scale, angles.sin() * spec.rotary_scale
        x, added = self._weights["model.embed_tokens.weight"].index_select(0, tokens).float(), None
        for layer in range(spec.layers):
            name = f"model.layers.{layer}"
            normed = self._norm(x, f"{name}.input_layernorm", added)
            added = self._attention(normed, layer, cos, sin)
            if layer == spec.layers - 1 and outputs is not None:
                x, added = x.index_select(0, outputs), added.index_select(0, outputs)
            normed = self._norm(x, f"{name}.post_attention_layernorm", added)
            added = self._mlp(normed, f"{name}.mlp")
        return self._norm(x, "model.norm", added)

    def _attention(self, x: Tensor, layer: int, cos: Tensor, sin: Tensor) -> Tensor:
        spec, name = self._spec, f"model.layers.{layer}.self_attn"
        qkv = self._linear(x, f"{name}.qkv_proj").unflatten(1, (-1, spec.head_size))
        q, k = self._rotate(qkv[:, : -spec.kv_heads], name, cos, sin)
        v = qkv[:, -spec.kv_heads :]
        scoring = Scoring(spec.head_size**-0.5, spec.windows[layer])
        out = self._backend.attend(layer, q, k, v, scoring)
        return self._linear(out.flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        activated = self._activate(self._linear(x, f"{name}.gate_up_proj"))
        return self._linear(activated, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        if weight.is_cpu and weight.dtype != torch.float32:  # 16-bit products are slow there.
            x, parts = x.float(), weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
            out = torch.cat([functional.linear(x, part.float()) for part in parts], 1)
            return out if bias is None else out + bias
        return functional.linear(x.to(weight.dtype), weight, bias)

    def _norm(self, x: Tensor, name: str, added: Tensor | None = None) -> Tensor:
        """`added` goes into `x` first, in place."""
        if added is not None:
            x += added
        weight = self._weights[f"{name}.weight"]
        return functional.rms_norm(x.float(), x.shape[-1:], weight, self._spec.epsilon)

    def _rotate(self, qk: Tensor, name: str, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Norm and rotate the heads of the queries and the keys. It may overwrite them."""

        def rotate(x: Tensor, norm: str) -> Tensor:
            a, b = (self._norm(x, f"{name}.{norm}") if self._spec.head_norms else x).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        heads = self._spec.heads
        return rotate(qk[:, :heads], "q_norm"), rotate(qk[:, heads:], "k_norm")

    def _activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return functional.silu(gate.float()) * up
