"""The Llama-family decoder in PyTorch operators."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.runtime.backends.base import Backend, Scoring
from kvfork.runtime.batch import Batch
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

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            dtype = self._backend.shape.dtype if tensor.ndim == 2 else torch.float32
            self._weights[name] = tensor.detach().to(self._backend.device, dtype, copy=True)

    def forward(self, batch: Batch) -> None:
        spec, device = self._spec, self._backend.device
        self._backend.prepare(batch)
        tokens, positions, outputs = (
            torch.from_numpy(array).to(device)
            for array in (batch.tokens, batch.positions(), batch.output_rows())
        )
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * spec.rotary_scale, angles.sin() * spec.rotary_scale
        x = self._weights["model.embed_tokens.weight"][tokens].float()
        for layer in range(spec.layers):
            name = f"model.layers.{layer}"
            x = x + self._attention(self._norm(x, f"{name}.input_layernorm"), layer, cos, sin)
            if layer == spec.layers - 1:
                x = x[outputs]
            x = x + self._mlp(self._norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        self._final = self._norm(x, "model.norm")

    def logits(self, first: int, count: int) -> Tensor:
        head = "model.embed_tokens" if self._spec.tied else "lm_head"
        return self._linear(self._final[first : first + count], head)

    def _attention(self, x: Tensor, layer: int, cos: Tensor, sin: Tensor) -> Tensor:
        spec, name = self._spec, f"model.layers.{layer}.self_attn"
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj").unflatten(1, (-1, spec.head_size))
            for part in "qkv"
        )
        if spec.head_norms:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        scoring = Scoring(spec.head_size**-0.5, spec.windows[layer])
        out = self._backend.attend(layer, _rotate(q, cos, sin), _rotate(k, cos, sin), v, scoring)
        return self._linear(out.flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gate, up = self._linear(x, f"{name}.gate_proj"), self._linear(x, f"{name}.up_proj")
        return self._linear(functional.silu(gate) * up, f"{name}.down_proj")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(
            x, x.shape[-1:], self._weights[f"{name}.weight"], self._spec.epsilon
        )

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        if weight.is_cpu and weight.dtype != torch.float32:  # 16-bit products are slow there.
            parts = weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
            out = torch.cat([functional.linear(x, part.float()) for part in parts], 1)
        else:
            out = functional.linear(x.to(weight.dtype), weight).float()
        return out if bias is None else out + bias


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
