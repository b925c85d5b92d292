"""Decoding steps as CUDA graphs, which launch a whole forward pass at once."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Model
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.torch import segments
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.triton.backend import Pattern, Staged, TritonBackend
from kvfork.models.spec import ModelSpec

PADDED_ROWS = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512)
# Room for a tree this deep on average, and for the cutting of long runs.
PARTIALS_PER_ROW, SPARE_PARTIALS = 8, 2048

Action = Callable[[], None]


class Recorder:
    """Captures graphs that share their temporary memory, so none may leave a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._first: torch.cuda.CUDAGraph | None = None

    @torch.inference_mode()
    def record(self, action: Action) -> Action:
        """Something that repeats `action`, which must be harmless to run an extra time."""
        if self._stream is None:
            action()  # As on a GPU, so that the interpreter shows any harm.
            return action
        # A first run compiles the kernels and sets cuBLAS up, which a capture does not allow.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            action()
        torch.cuda.current_stream().wait_stream(self._stream)
        gc.collect()  # Nor does it allow the collector to destroy some older graph.
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        with (
            # A capture makes tensors for the random generator, which anyone's next one updates.
            torch.inference_mode(False),
            # Other threads, a trainer's for one, may go on using the GPU meanwhile.
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            action()
        self._first = self._first or graph
        return graph.replay


@dataclass(frozen=True)
class _Buffers:
    inputs: Tensor  # The tokens, and their positions.
    segments: Tensor
    staged: dict[Pattern, Staged]
    final: Tensor


class GraphedDecoder(TorchDecoder):
    """Other steps, and those too large for the buffers, launch their kernels one by one."""

    def __init__(self, spec: ModelSpec, backend: TritonBackend, twin: Model | None = None) -> None:
        super().__init__(spec, backend, twin)
        self._triton = backend
        self._patterns = {
            Pattern(backend.attended(index), mixer.heads, mixer.window): None
            for index, mixer in self._attentions
        }
        self._recorder = Recorder(backend.device)
        self._buffers: dict[int, _Buffers] = {}
        self._replays: dict[int, Action] = {}
        self._cache_address = backend.cache.data_ptr()

    def forward(self, batch: Batch) -> None:
        if not (batch.decodes and self.replay(batch)):
            super().forward(batch)

    def replay(self, batch: Batch, tokens: Tensor | None = None) -> bool:
        """Decode, or return False if no graph takes the step. `tokens` replace the batch's."""
        count = len(batch.tokens)
        if count > PADDED_ROWS[-1]:
            return False
        rows = next(rows for rows in PADDED_ROWS if rows >= count)
        if rows not in self._buffers:
            self._buffers[rows] = self._reserve(rows)
        buffers = self._buffers[rows]
        tilings = [(one, self._triton.tile(batch, its)) for its, one in buffers.staged.items()]
        if not all(staged.fits(tiling) for staged, tiling in tilings):
            return False
        graph = self._graph(rows)
        for staged, tiling in tilings:
            staged.refill(tiling)
        if self._recurrent:
            fields = segments.padded(segments.describe(batch), rows)
            buffers.segments.copy_(upload(fields, self._triton.device))
        inputs = np.zeros((2, rows), np.int32)
        inputs[:, :count] = batch.tokens, batch.chunks[:, 0]
        buffers.inputs.copy_(upload(inputs, self._triton.device))
        if tokens is not None:
            buffers.inputs[0, :count] = tokens
        graph()
        self._final = buffers.final[:count]
        return True

    def _reserve(self, rows: int) -> _Buffers:
        backend, partials = self._triton, PARTIALS_PER_ROW * rows + SPARE_PARTIALS
        return _Buffers(
            torch.zeros((2, rows), dtype=torch.int32, device=backend.device),
            torch.zeros((segments.FIELDS, rows), dtype=torch.int64, device=backend.device),
            {pattern: backend.reserve(rows, partials, pattern) for pattern in self._patterns},
            torch.zeros((rows, self._spec.hidden), dtype=torch.float32, device=backend.device),
        )

    def _graph(self, rows: int) -> Action:
        buffers = self._buffers[rows]

        def decode() -> None:
            self._triton.prepare_staged(buffers.staged)
            tokens, positions = buffers.inputs.unbind()
            stacks = [segments.segments_of(buffers.segments, 1)]
            buffers.final.copy_(self._decode(tokens, positions, stacks))

        # A cache that was released may have come back somewhere else.
        if (address := self._triton.cache.data_ptr()) != self._cache_address:
            self._replays.clear()
            self._cache_address = address
        if rows not in self._replays:
            # Recording runs it, and a state must move on only once. So every row is padding.
            none = np.zeros((segments.FIELDS, 0), np.int64)
            buffers.segments.copy_(upload(segments.padded(none, rows), self._triton.device))
            for staged in buffers.staged.values():
                staged.buffer.zero_()
            self._replays[rows] = self._recorder.record(decode)
        return self._replays[rows]
