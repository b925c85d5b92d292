"""Runs a spec in the C++ kernels: see `csrc/decoder.h`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from kvfork.backends.batch import Batch, Ints
from kvfork.backends.cpu.backend import NativeBackend, as_floats
from kvfork.backends.cpu.fields import spec_fields
from kvfork.models.formats import GROUP, OWN_FORMATS, packed_format
from kvfork.models.lora import Placed
from kvfork.models.packing.fields import GRID_UNITS, dtype_name, gguf_table, joined
from kvfork.models.packing.rows import fields_of
from kvfork.models.pieces import Piece, parts_of
from kvfork.models.spec import ModelSpec, Weight, weights_in

PACKED_VALUES = 1 << 21  # At a time, so that a change of dtype never doubles a large matrix.


class NativeDecoder:
    def __init__(self, spec: ModelSpec, backend: NativeBackend) -> None:
        self._spec, self._backend, self.vocab = spec, backend, spec.vocab
        self._numbers = {weight: number for number, weight in enumerate(weights_in(spec))}
        for weight in self._numbers:
            _check_span(weight)
        fields, dtype = spec_fields(spec, self._numbers), dtype_name(backend.shape.dtype)
        self._decoder = backend.kernels.Decoder(backend.threads, backend.cache, fields, dtype)
        for name in GRID_UNITS.keys() & {weight.format for weight in self._numbers}:
            self._decoder.set_grid(name, gguf_table(name).byte().numpy())
        self._logits = torch.empty(0, spec.vocab, dtype=torch.float32, device="cpu")
        self._last: Batch

    def load(self, pieces: Iterable[Piece]) -> None:
        for weight, first, tensor in parts_of(self._spec, pieces):
            if not weight.matrix:
                self._decoder.set_vector(self._numbers[weight], as_floats(tensor).ravel())
            elif tensor.ndim == 2:
                self._pack(weight, 0, first, tensor)
            else:
                for expert, matrix in enumerate(tensor, first):
                    self._pack(weight, expert, 0, matrix)

    def release(self) -> None:
        self._decoder.release()

    def set_adapter(self, slot: int, adapter: Placed) -> None:
        numbers: Mapping[Any, int] = self._numbers
        matrices = [(numbers[key], a.numpy(), b.numpy(), s) for key, (a, b, s) in adapter.items()]
        self._decoder.set_adapter(self._backend.threads, slot, matrices)

    def forward(self, batch: Batch, tokens: Ints | None = None) -> None:
        self._last = batch
        given = batch.tokens if tokens is None else tokens
        self._decoder.forward(self._backend.convert(batch), given, batch.routed)

    def routes(self) -> Ints:
        rows, (layers, chosen) = len(self._last.tokens), self._spec.routing
        found = np.empty((len(layers), rows, chosen), np.int32)
        self._decoder.routes(found)
        routes = np.zeros((rows, len(self._spec.layers), chosen), np.int32)
        routes[:, layers] = found.swapaxes(0, 1)
        return routes

    @property
    def experts_used(self) -> int:
        """Those whose weights the last batch read, in all layers."""
        return int(self._decoder.experts_used)

    def logits(self, first: int, count: int) -> torch.Tensor:
        if count > self._logits.shape[0]:
            self._logits = self._logits.new_empty(count, self._logits.shape[1])
        logits = self._logits[:count]
        self._decoder.logits(first, logits.numpy())
        return logits

    def hidden(self, first: int, count: int) -> torch.Tensor:
        states = torch.empty(count, self._spec.hidden, dtype=torch.float32, device="cpu")
        self._decoder.hidden(first, states.numpy())
        return states

    def _pack(self, weight: Weight, expert: int, first: int, matrix: torch.Tensor) -> None:
        number = self._numbers[weight]
        dtype = torch.float32 if weight.format == "float32" else self._backend.shape.dtype
        takes_bytes = packed_format(weight) and weight.format not in OWN_FORMATS
        for rows in matrix.split(max(1, PACKED_VALUES // matrix.shape[1])):
            if takes_bytes and rows.dtype != torch.uint8:
                rows = joined(fields_of(rows, weight))
            values = rows.to("cpu", torch.uint8 if takes_bytes else dtype).contiguous()
            bits = values.flatten().view(torch.uint8).view(len(rows), -1).numpy()
            self._decoder.set_matrix(self._backend.threads, number, expert, first, bits)
            first += len(rows)


def _check_span(weight: Weight) -> None:
    if (form := packed_format(weight)) and form.codes.kind == "uint" and form.scales.span % GROUP:
        raise ValueError(
            f"{weight.name} has a scale for each {form.scales.span} inputs, and the native kernels "
            f"need a multiple of {GROUP}: pass dtype='float32' or backend='torch'"
        )
