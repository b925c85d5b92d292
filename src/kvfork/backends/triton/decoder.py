"""Runs a spec with its small operations fused, since each launch costs time."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.triton import decoder_kernels as kernels
from kvfork.backends.triton.backend import HEAD_TILE
from kvfork.backends.triton.interpreter import OPTIONS
from kvfork.models.spec import AttentionSpec, NormSpec

ACTIVATED_TILE = 1024


class TritonDecoder(TorchDecoder):
    """Each result comes in the weights' dtype, ready for the product that follows."""

    def _norm(self, x: Tensor, norm: NormSpec, added: Tensor | None = None) -> Tensor:
        (rows, size), weight = x.shape, self._weights[norm.weight]
        out, padded = self._result(rows, size), next_power_of_2(size)
        if rows:
            kernels.norm[(rows,)](
                out, x, added, weight, float(norm.epsilon), size, padded,
                num_warps=min(16, cdiv(padded, 256)), **OPTIONS,
            )  # fmt: skip
        return out

    def _rotate(
        self, qk: Tensor, spec: AttentionSpec, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, heads, size = qk.shape
        norms = (
            self._weights[one.weight] if one else None for one in (spec.query_norm, spec.key_norm)
        )
        epsilon = spec.query_norm.epsilon if spec.query_norm else 0.0
        kernels.rotate[(cdiv(rows * heads, HEAD_TILE),)](
            qk, cos, sin, *norms, float(epsilon), rows, qk.stride(0), heads, spec.heads,
            size // 2, next_power_of_2(size // 2), HEAD_TILE, **OPTIONS,
        )  # fmt: skip
        return qk[:, : spec.heads], qk[:, spec.heads :]

    def _activate(self, gate_up: Tensor) -> Tensor:
        rows, size = len(gate_up), gate_up.shape[1] // 2
        out = self._result(rows, size)
        if rows:
            kernels.activate[(cdiv(rows * size, ACTIVATED_TILE),)](
                out, gate_up, rows * size, size, ACTIVATED_TILE, **OPTIONS
            )
        return out

    def _result(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._backend.shape.dtype, device=self._backend.device)
