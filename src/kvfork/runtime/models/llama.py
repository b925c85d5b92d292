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


class TorchLlama:
    """The residual stream, norms and rotations are float32, whatever the weights are."""

    def __init__(self, spec: LlamaSpec, backend: Backend) -> None:
        self._spec = spec
        self._backend = backend
        self._weights: dict[str, Tensor] = {}
        self._frequencies = torch.tensor(spec.frequencies, dtype=torch.float32).to(backend.device)
        self._final = torch.empty(0)

    @torch.inference_mode()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            if name not in self._weights:
                dtype = self._backend.shape.dtype if tensor.ndim == 2 else torch.float32
                device = self._backend.device
                self._weights[name] = torch.empty(tensor.shape, dtype=dtype, device=device)
            self._weights[name].copy_(tensor)  # In place, since CUDA graphs hold the addresses.

    def forward(self, batch: Batch) -> None:
        self._backend.prepare(batch)
        parts = batch.tokens, batch.positions(), batch.output_rows()
        joined = upload(np.concatenate(parts), self._backend.device)
        self._final = self._decode(*joined.split([len(part) for part in parts]))

    def logits(self, first: int, count: int) -> Tensor:
        head = "model.embed_tokens" if self._spec.tied else "lm_head"
        return self._linear(self._final[first : first + count], head).float()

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
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj").unflatten(1, (-1, spec.head_size))
            for part in "qkv"
        )
        if spec.head_norms:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = self._rotate(q, cos, sin), self._rotate(k, cos, sin)
        scoring = Scoring(spec.head_size**-0.5, spec.windows[layer])
        out = self._backend.attend(layer, q, k, v, scoring)
        return self._linear(out.flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gate, up = self._linear(x, f"{name}.gate_proj"), self._linear(x, f"{name}.up_proj")
        return self._linear(self._activate(gate, up), f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        if weight.is_cpu and weight.dtype != torch.float32:  # 16-bit products are slow there.
            x, parts = x.float(), weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
            out = torch.cat([functional.linear(x, part.float()) for part in parts], 1)
        else:
            out = functional.linear(x.to(weight.dtype), weight)
        return out if bias is None else out + bias

    def _norm(self, x: Tensor, name: str, added: Tensor | None = None) -> Tensor:
        """`added` goes into `x` first, in place."""
        if added is not None:
            x += added
        weight = self._weights[f"{name}.weight"]
        return functional.rms_norm(x.float(), x.shape[-1:], weight, self._spec.epsilon)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def _activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate.float()) * up
