"""A step as two CUDA graphs: the layers, and then the head with the sampler.

The first goes by the step's rows, and the second by its tokens to sample and what they ask for.
One graph for both would have to be captured for every pair.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Model
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload, whole_device
from kvfork.backends.runner import GPU_LOGIT_ROWS, Runner
from kvfork.backends.slots import Array
from kvfork.backends.torch import sampler
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.torch.lora import AdaptedRows
from kvfork.backends.triton import recurrent, sampling
from kvfork.backends.triton.backend import Pattern, TritonBackend
from kvfork.backends.triton.staging import Staged, same_tiling
from kvfork.models.spec import ModelSpec
from kvfork.sampling.metadata import MEASURE_PAIRS, PADDING, table_of

PADDED_ROWS = (1, 8, 16, 32, 64, 128, 192, *range(256, 1024, 128), *range(1024, 2049, 256))
PADDED_TOP_LOGPROBS = (0, 8, 32, 128)
# Room for a tree this deep on average, and for the cutting of long runs.
PARTIALS_PER_ROW, SPARE_PARTIALS = 8, 4096

Replay = Callable[[], None]


class Graphs:
    """Captures graphs that share their temporary memory, so none may leave a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.replays: dict[Hashable, Any] = {}  # With their buffers, as their users key them.

    def clear(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._stream.device).synchronize()
        self._graphs, self.replays = [], {}

    @torch.inference_mode()
    def capture(self, action: Replay) -> Replay:
        """Something that repeats `action`, which must be harmless to run an extra time."""
        if self._stream is None:
            quiet = np.errstate(all="ignore")(action)  # Padding may hold anything.
            quiet()  # As on a GPU, so that the interpreter shows any harm.
            return quiet
        # A first run compiles the kernels, which a capture does not allow.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            action()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        with (
            whole_device,
            _no_collection(),
            # A capture makes tensors for the random generator, which anyone's next one updates.
            torch.inference_mode(False),
            # Other threads, a trainer's for one, may go on launching meanwhile.
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            action()
        self._graphs.append(graph)
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy some older graph, which a capture does not allow."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _padded(count: int, sizes: tuple[int, ...]) -> int | None:
    return sizes[bisect_left(sizes, count)] if count <= sizes[-1] else None


def _partials(rows: int) -> int:
    return PARTIALS_PER_ROW * rows + SPARE_PARTIALS


def _padding(rows: int) -> np.ndarray:
    """`_Buffers.inputs` with no row in use, which a negative position says."""
    return np.array([[0], [-1], [0], [-1]], np.int32).repeat(rows, 1)


@dataclass
class _Buffers:
    inputs: Tensor  # The tokens, their positions, the output rows, and the adapters' slots.
    segments: Tensor
    staged: dict[Pattern, Staged]
    tiled: Batch | None = None  # The one whose tilings are staged.


class GraphedDecoder(TorchDecoder):
    """A step that is too large for the buffers launches its kernels one by one."""

    def __init__(self, spec: ModelSpec, backend: TritonBackend, donor: Model | None = None) -> None:
        super().__init__(spec, backend, donor)
        self.graphs = Graphs(backend.device)
        # Every graph leaves its final states here.
        self.final = torch.zeros((PADDED_ROWS[-1], spec.hidden), device=backend.device).float()
        self.replayed = False  # The last batch.
        self._triton = backend
        self._patterns = {
            Pattern(backend.attended(index), mixer.heads, mixer.window): None
            for index, mixer in self._attentions
        }
        self._captured = self._addresses()
        # One for all graphs: in their own memory, each larger one would add to the smaller ones'.
        values = max(mixer.heads * mixer.head_size for _, mixer in self._attentions)
        self._totals = self.final.new_empty(_partials(PADDED_ROWS[-1]) * values)

    def forward(self, batch: Batch, tokens: Tensor | None = None) -> None:
        rows = _padded(len(batch.tokens), PADDED_ROWS)
        self.replayed = rows is not None and not batch.routed and self._replay(batch, tokens, rows)
        if not self.replayed:
            super().forward(batch, tokens)

    def _replay(self, batch: Batch, tokens: Tensor | None, rows: int) -> bool:
        device, count = self._triton.device, len(batch.tokens)
        if (addresses := self._addresses()) != self._captured:
            self.graphs.clear()
            self._captured = addresses
        adapters = batch.row_adapters()
        if (key := (rows, adapters is not None)) not in self.graphs.replays:
            self.graphs.replays[key] = self._capture(*key)
        buffers, replay = self.graphs.replays[key]
        if not same_tiling(batch, buffers.tiled):
            tilings = [(one, self._triton.tile(batch, its)) for its, one in buffers.staged.items()]
            if not all(staged.fits(tiling) for staged, tiling in tilings):
                return False
            for staged, tiling in tilings:
                staged.refill(tiling)
            buffers.tiled = batch
        if self._recurrent:
            buffers.segments.copy_(upload(recurrent.fields_of(batch, rows), device))
        inputs, outputs = _padding(rows), batch.output_rows()
        inputs[0, :count], inputs[1, :count] = batch.tokens, batch.positions()
        inputs[2, : len(outputs)] = outputs
        if adapters is not None:
            inputs[3, :count] = adapters
        buffers.inputs.copy_(upload(inputs, device))
        if tokens is not None:
            buffers.inputs[0, :count] = tokens
        replay()
        self._final = self.final
        return True

    def _addresses(self) -> tuple[int, ...]:
        """What was released may have come back somewhere else, and adapters may have grown."""
        weights = self.weights
        return self._triton.cache.data_ptr(), weights.storages.releases, weights.adapters.widths

    def _capture(self, rows: int, adapted: bool) -> tuple[_Buffers, Replay]:
        """Capturing runs it, which does no harm while every row is padding."""
        backend, partials = self._triton, _partials(rows)
        buffers = _Buffers(
            upload(_padding(rows), backend.device),
            torch.zeros((recurrent.FIELDS, rows), dtype=torch.int64, device=backend.device),
            {
                pattern: backend.reserve(rows, partials, pattern, self._totals)
                for pattern in self._patterns
            },
        )

        def decode() -> None:
            tokens, positions, outputs, slots = buffers.inputs.unbind()
            backend.prepare_staged(buffers.staged, positions)
            stacks = [recurrent.segments_in(buffers.segments, rows)]
            adapters = AdaptedRows(slots) if adapted else None
            self.final[:rows] = self._decode(tokens, positions, stacks, outputs, adapters)

        return buffers, self.graphs.capture(decode)


class GraphRunner(Runner):
    model: GraphedDecoder

    def release(self) -> None:
        if self.slots.grown:
            self.model.graphs.clear()
        super().release()

    def _sample(self, records: np.ndarray, ranks: list[Tensor]) -> list[Array]:
        count = len(records)
        if not (count and self.model.replayed) or records["ranked"].any():
            return super()._sample(records, ranks)
        rows = _padded(count, PADDED_ROWS)
        top = _padded(int(records["top_logprobs"].max()), PADDED_TOP_LOGPROBS)
        if rows is None or top is None:
            return super()._sample(records, ranks)
        slots, edits, replays = self.slots, sampler.edits_in(records), self.model.graphs.replays
        # Tables move only as they grow, so their sizes say which ones a graph has captured.
        read = (slots.tokens, slots.counts, slots.biases, slots.masks) if edits else (slots.tokens,)
        measured = bool(records["measures"].any())
        if (key := (rows, top, measured, edits, *map(len, read))) not in replays:
            replays[key] = self._capture(rows, min(top, self.model.vocab), measured, edits)
        table, out, replay = replays[key]
        padded = np.concatenate([table_of(records), table_of(PADDING).repeat(rows - count, 0)])
        table.copy_(upload(padded, table.device))
        replay()
        return [out[:count].clone()]

    def _capture(
        self, rows: int, top: int, measured: bool, edits: frozenset[str]
    ) -> tuple[Tensor, Tensor, Replay]:
        model, slots = self.model, self.slots
        table = upload(table_of(PADDING).repeat(rows, 0), self.backend.device)
        out = table.new_zeros((rows, 1 + top + MEASURE_PAIRS * measured, 2))

        def sample() -> None:
            for some, part in zip(*(x.split(GPU_LOGIT_ROWS) for x in (table, out)), strict=True):
                states = model.final.index_select(0, sampler.indices(some, "row"))
                part.copy_(sampling.sample(model.head(states), some, slots, top, measured, edits))

        return table, out, model.graphs.capture(sample)
