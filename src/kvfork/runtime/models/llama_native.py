"""The Llama-family decoder in the C++ kernels: see `csrc/decoder.h`."""

from collections.abc import Iterable

import torch

from kvfork.runtime.backends.native import NativeBackend, as_floats
from kvfork.runtime.batch import Batch
from kvfork.runtime.models.llama_spec import LlamaSpec

PACKED_ROWS = 4096  # At a time, so that a change of dtype never doubles a large matrix.


class NativeLlama:
    def __init__(self, spec: LlamaSpec, backend: NativeBackend) -> None:
        self._backend = backend
        self._weights = backend.kernels.Weights(
            spec.layers, spec.hidden, spec.intermediate, spec.heads, spec.kv_heads,
            spec.head_size, spec.vocab, spec.tied,
        )  # fmt: skip
        self._decoder = backend.kernels.Decoder(
            backend.threads, self._weights, backend.cache, spec.epsilon, spec.frequencies,
            spec.rotary_scale, [window or 0 for window in spec.windows],
        )  # fmt: skip
        self._logits = torch.empty(0, spec.vocab, dtype=torch.float32)

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            *path, module, kind = name.split(".")
            layer = int(path[2]) if len(path) > 2 else 0
            if kind == "bias":
                self._weights.set_bias(module, layer, as_floats(tensor))
            elif tensor.ndim == 1:
                self._weights.set_norm(module, layer, as_floats(tensor))
            else:
                self._pack(module, layer, tensor.detach())

    def forward(self, batch: Batch) -> None:
        self._decoder.forward(self._backend.convert(batch), batch.tokens)

    def logits(self, first: int, count: int) -> torch.Tensor:
        if count > len(self._logits):
            self._logits = self._logits.new_empty(count, self._logits.shape[1])
        logits = self._logits[:count]
        self._decoder.logits(first, logits.numpy())
        return logits

    def _pack(self, module: str, layer: int, matrix: torch.Tensor) -> None:
        for first in range(0, len(matrix), PACKED_ROWS):
            rows = matrix[first : first + PACKED_ROWS].to("cpu", self._backend.shape.dtype)
            bits = rows.contiguous().view(torch.uint16 if rows.itemsize == 2 else torch.float32)
            self._weights.set_matrix(self._backend.threads, module, layer, first, bits.numpy())
