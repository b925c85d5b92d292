"""The Llama-family decoder with its small operations fused, since each launch costs time."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.runtime.gpu import decoder_kernels as kernels
from kvfork.runtime.gpu.backend import HEAD_TILE, OPTIONS
from kvfork.runtime.models.llama import TorchLlama

ACTIVATED_TILE = 1024


class TritonLlama(TorchLlama):
    """Each result comes in the weights' dtype, ready for the product that follows."""

    def _norm(self, x: Tensor, name: str, added: Tensor | None = None) -> Tensor:
        out, size, weight = self._result(x), x.shape[-1], self._weights[f"{name}.weight"]
        padded = next_power_of_2(size)
        if len(x):
            kernels.norm[(x.numel() // size,)](
                out, x, added, weight, float(self._spec.epsilon), size, padded,
                num_warps=min(8, cdiv(padded, 256)), **OPTIONS,
            )  # fmt: skip
        return out

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out, (rows, heads, size) = self._result(x), x.shape
        kernels.rotate[(cdiv(rows * heads, HEAD_TILE),)](
            out, x, cos, sin, rows, heads, size // 2, next_power_of_2(size // 2), HEAD_TILE,
            **OPTIONS,
        )  # fmt: skip
        return out

    def _activate(self, gate: Tensor, up: Tensor) -> Tensor:
        out, count = self._result(gate), gate.numel()
        if count:
            kernels.activate[(cdiv(count, ACTIVATED_TILE),)](
                out, gate, up, count, ACTIVATED_TILE, **OPTIONS
            )
        return out

    def _result(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape, dtype=self._backend.shape.dtype)
