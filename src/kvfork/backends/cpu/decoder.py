"""Runs a spec in the C++ kernels: see `csrc/decoder.h`."""

from collections.abc import Iterable, Iterator

import torch

from kvfork.backends.batch import Batch
from kvfork.backends.cpu.backend import NativeBackend, as_floats
from kvfork.models.spec import LinearSpec, ModelSpec, NormSpec

PACKED_ROWS = 4096  # At a time, so that a change of dtype never doubles a large matrix.


class NativeDecoder:
    def __init__(self, spec: ModelSpec, backend: NativeBackend) -> None:
        self._backend = backend
        attention, shape = [layer.attention for layer in spec.layers], backend.shape
        heads = uniform("their heads", (one.heads for one in attention))
        rotary = uniform("their rotation", (one.rotary for one in attention))
        inner = uniform("the size of their MLP", (layer.mlp.up.outputs for layer in spec.layers))
        norms = (part for part in spec.parts() if isinstance(part, NormSpec))
        epsilon = uniform("their norms' epsilon", (norm.epsilon for norm in norms))
        self._weights = backend.kernels.Weights(
            len(spec.layers), spec.hidden, inner, heads, shape.kv_heads, shape.head_size,
            spec.vocab, spec.tied,
        )  # fmt: skip
        self._decoder = backend.kernels.Decoder(
            backend.threads, self._weights, backend.cache, epsilon, rotary.frequencies,
            rotary.scale, [one.window or 0 for one in attention],
        )  # fmt: skip
        self._slots = {
            name: (part, slot, layer)
            for part, slot, layer in _slots(spec)
            if part
            for name in part.shapes()
        }
        self._logits = torch.empty(0, spec.vocab, dtype=torch.float32)

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            part, slot, layer = self._slots[name]
            if isinstance(part, NormSpec):
                self._weights.set_norm(slot, layer, as_floats(tensor))
            elif name == part.bias:
                self._weights.set_bias(slot, layer, as_floats(tensor))
            else:
                self._pack(slot, layer, tensor.detach())

    def forward(self, batch: Batch) -> None:
        self._decoder.forward(self._backend.convert(batch), batch.tokens)

    def logits(self, first: int, count: int) -> torch.Tensor:
        if count > len(self._logits):
            self._logits = self._logits.new_empty(count, self._logits.shape[1])
        logits = self._logits[:count]
        self._decoder.logits(first, logits.numpy())
        return logits

    def _pack(self, slot: str, layer: int, matrix: torch.Tensor) -> None:
        for first in range(0, len(matrix), PACKED_ROWS):
            rows = matrix[first : first + PACKED_ROWS].to("cpu", self._backend.shape.dtype)
            bits = rows.contiguous().view(torch.uint16 if rows.itemsize == 2 else torch.float32)
            self._weights.set_matrix(self._backend.threads, slot, layer, first, bits.numpy())


def _slots(spec: ModelSpec) -> Iterator[tuple[LinearSpec | NormSpec | None, str, int]]:
    """Each part, with the word and the layer by which `csrc/weights.h` finds its place."""
    yield spec.embedding, "embedding", 0
    yield spec.head, "head", 0
    yield spec.norm, "norm", 0
    for index, layer in enumerate(spec.layers):
        yield layer.attention_norm, "attention_norm", index
        yield layer.attention.query, "query", index
        yield layer.attention.key, "key", index
        yield layer.attention.value, "value", index
        yield layer.attention.query_norm, "query_norm", index
        yield layer.attention.key_norm, "key_norm", index
        yield layer.attention.output, "output", index
        yield layer.mlp_norm, "mlp_norm", index
        yield layer.mlp.gate, "gate", index
        yield layer.mlp.up, "up", index
        yield layer.mlp.down, "down", index
