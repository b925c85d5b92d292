"""The Llama-family decoder with its small operations fused, since each launch costs time."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.runtime.gpu import decoder_kernels as kernels
from kvfork.runtime.gpu.backend import HEAD_TILE
from kvfork.runtime.gpu.interpreter import OPTIONS
from kvfork.runtime.models.llama import TorchLlama

ACTIVATED_TILE = 1024


class TritonLlama(TorchLlama):
    """Each result comes in the weights' dtype, ready for the product that follows."""

    def _norm(self, x: Tensor, name: str, added: Tensor | None = None) -> Tensor:
        (rows, size), weight = x.shape, self._weights[f"{name}.weight"]
        out, padded = self._result(rows, size), next_power_of_2(size)
        if rows:
            kernels.norm[(rows,)](
                out, x, added, weight, float(self._spec.epsilon), size, padded,
                num_warps=min(16, cdiv(padded, 256)), **OPTIONS,
            )  # fmt: skip
        return out

    def _rotate(self, qk: Tensor, name: str, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        (rows, heads, size), spec = qk.shape, self._spec
        norms = (self._weights.get(f"{name}.{part}_norm.weight") for part in "qk")
        kernels.rotate[(cdiv(rows * heads, HEAD_TILE),)](
            qk, cos, sin, *norms, float(spec.epsilon), rows, qk.stride(0), heads, spec.heads,
            size // 2, next_power_of_2(size // 2), HEAD_TILE, **OPTIONS,
        )  # fmt: skip
        return qk[:, : spec.heads], qk[:, spec.heads :]

    def _activate(self, gate_up: Tensor) -> Tensor:
        rows, size = len(gate_up), self._spec.intermediate
        out = self._result(rows, size)
        if rows:
            kernels.activate[(cdiv(rows * size, ACTIVATED_TILE),)](
                out, gate_up, rows * size, size, ACTIVATED_TILE, **OPTIONS
            )
        return out

    def _result(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._backend.shape.dtype, device=self._backend.device)
