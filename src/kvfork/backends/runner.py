"""Runs a step on a backend: `launch` queues all of it, and `collect` waits for its tokens."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Backend, Model
from kvfork.backends.batch import Ints, Reading, SamplerInput, Step
from kvfork.backends.devices import selected, upload, use_threads
from kvfork.backends.records import Records
from kvfork.backends.slots import Array
from kvfork.sampling.metadata import MEASURE_PAIRS, Measures, RankedTop
from kvfork.scheduler.kinds import Copy, Kind

# Logits are made this many rows at a time: a whole step's would take hundreds of megabytes.
# A GPU takes more, since each round reads the whole head.
CPU_LOGIT_ROWS, GPU_LOGIT_ROWS = 64, 256


class SamplerOutput(NamedTuple):
    """For each token that was wanted."""

    tokens: list[int]
    logprobs: list[float]
    tops: list[dict[int, float]]
    measures: list[Measures]


@dataclass(frozen=True)
class Launched:
    records: np.ndarray
    results: list[Array]  # From `Backend.sample`, on their way to the host.
    rows: dict[tuple[Reading, int], Tensor]  # Float32 copies of those that the step reads.
    routes: Array | None
    ranks: list[Tensor]  # Of the tokens whose records ask for theirs.
    arrived: torch.cuda.Event | None


class Runner:
    """Any thread may call it, one at a time."""

    def __init__(
        self, model: Model, backend: Backend, threads: int | None = None, *, uses_torch: bool = True
    ) -> None:
        """With no `threads`, PyTorch's count is left alone."""
        self.model, self.backend, self.uses_torch = model, backend, uses_torch
        self.overlaps = backend.overlaps  # A step may be launched before the last is collected.
        self._threads = threads
        self._logit_rows = CPU_LOGIT_ROWS if backend.device.type == "cpu" else GPU_LOGIT_ROWS
        self.slots = backend.slot_tables(model.vocab)

    def launch(self, step: Step) -> Launched:
        with self._on_this_thread():
            if step.copies:
                self.backend.copy_blocks(step.copies)
            slots, records = self.slots, self.slots.update(step.sampling)
            slots.keeps_tokens = self.overlaps
            filled = slots.tokens[slots.put(step.batch.tokens)] if self.overlaps else None
            self.model.forward(step.batch, filled)
            ranks = list[Tensor]()
            results = self._sample(records, ranks)
            routes = self.model.routes() if step.batch.routed else None
            rows = self._read(step.reads) if step.reads else {}
            return self._send(records, results, rows, routes, ranks)

    def collect(self, launched: Launched) -> SamplerOutput:
        """A step's only wait for the device."""
        if launched.arrived:
            launched.arrived.synchronize()
        tokens, logprobs, tops = list[int](), list[float](), list[dict[int, float]]()
        measures = list[Measures]()
        for result in map(np.asarray, launched.results):
            count, pairs, _ = result.shape
            some = slice(len(tokens), len(tokens) + count)
            if pairs > MEASURE_PAIRS and launched.records["measures"][some].any():
                pairs -= MEASURE_PAIRS
                measures += result[:, pairs:].reshape(count, -1)[:, :-1].tolist()
            else:
                measures += [[]] * count
            if pairs == 1:
                tops += [{}] * count
            else:
                tops += self._tops(result[:, 1:pairs], launched.records[some])
            tokens += result[:, 0, 0].astype(np.int64).tolist()
            logprobs += result[:, 0, 1].tolist()
        if launched.ranks:
            asking, ranks = np.flatnonzero(launched.records["ranked"]), torch.cat(launched.ranks)
            for at, rank in zip(asking.tolist(), ranks.tolist(), strict=True):
                tops[at] = RankedTop(tops[at], rank)
        return SamplerOutput(tokens, logprobs, tops, measures)

    def sample(
        self, sampling: SamplerInput, logits: list[Tensor], processed: list[Tensor]
    ) -> SamplerOutput:
        """A token from each of some rows of logits, which were read and then processed."""
        with self._on_this_thread():
            records = self.slots.update(sampling)
            result = self.backend.sample(
                torch.stack(logits), records, self.slots, torch.stack(processed)
            )
            return self.collect(self._send(records, [result], {}, None, []))

    def copy(self, copies: list[Copy]) -> None:
        if copies:
            with self._on_this_thread():
                self.backend.copy_blocks(copies)

    def read(self, kind: Kind, addresses: Ints, offsets: Ints) -> Records:
        with self._on_this_thread():
            return self.backend.read(kind, addresses, offsets)

    def write(self, kind: Kind, addresses: Ints, offsets: Ints, records: Records) -> None:
        with self._on_this_thread():
            self.backend.write(kind, addresses, offsets, records)

    def release(self) -> None:
        """Give back the memory of the cache and of the slots. What they held is gone."""
        self.slots.shrink()
        self.backend.release()

    def _on_this_thread(self) -> AbstractContextManager[None]:
        return self._set_up_torch() if self.uses_torch else nullcontext()

    @contextmanager
    def _set_up_torch(self) -> Iterator[None]:
        """Its threads, inference mode and current GPU are each thread's own."""
        use_threads(self._threads)
        with torch.inference_mode(), selected(self.backend.device):
            yield

    def _sample(self, records: np.ndarray, ranks: list[Tensor]) -> list[Array]:
        results, most = [], self._logit_rows
        for logits, first, start, stop in self._logits_for(records["row"]):
            for at in range(start, stop, most):  # A row may have thousands of samples.
                some = records[at : min(stop, at + most)]
                if first:
                    some["row"] -= first
                if some["ranked"].any():
                    ranks += [_ranks(logits, some[some["ranked"] > 0])]
                results += [self.backend.sample(logits, some, self.slots)]
        return results

    def _read(self, reads: dict[Reading, list[int]]) -> dict[tuple[Reading, int], Tensor]:
        found: dict[tuple[Reading, int], Tensor] = {}
        for row in reads.get("hidden", ()):
            found["hidden", row] = self.model.hidden(row, 1)[0].clone()
        rows = np.array(reads.get("logits", ()), np.int64)
        for logits, first, start, stop in self._logits_for(rows):
            some = logits.index_select(0, upload(rows[start:stop] - first, logits.device)).float()
            for row, copy in zip(rows[start:stop].tolist(), some.unbind(), strict=True):
                found["logits", row] = copy
        return found

    def _logits_for(self, rows: np.ndarray) -> Iterator[tuple[Tensor, int, int, int]]:
        """A few rows of logits at a time, with the first of them and the `rows` that they serve."""
        start, listed = 0, rows.tolist()
        while start < rows.size:
            first = int(listed[start])
            stop = bisect_left(listed, first + self._logit_rows)
            yield self.model.logits(first, int(listed[stop - 1]) - first + 1), first, start, stop
            start = stop

    def _send(
        self,
        records: np.ndarray,
        results: list[Array],
        rows: dict[tuple[Reading, int], Tensor],
        routes: Array | None,
        ranks: list[Tensor],
    ) -> Launched:
        arrived = None
        if self.backend.device.type == "cuda":
            results = [result.to("cpu", non_blocking=True) for result in results]
            routes = None if routes is None else routes.to("cpu", non_blocking=True)
            ranks = [some.to("cpu", non_blocking=True) for some in ranks]
            (arrived := torch.cuda.Event()).record()
        return Launched(records, results, rows, routes, ranks, arrived)

    def _tops(self, pairs: np.ndarray, records: np.ndarray) -> list[dict[int, float]]:
        if not self.backend.orders_ties:
            order = np.lexsort((pairs[..., 0], -pairs[..., 1]))
            pairs = np.take_along_axis(pairs, order[..., None], 1)
        asked = np.arange(pairs.shape[1]) < records["top_logprobs"][:, None]
        listed = asked & (pairs[..., 1] > -np.inf)
        tokens, logprobs = pairs[listed].T
        all_rows = zip(tokens.astype(np.int64).tolist(), logprobs.tolist(), strict=True)
        return [dict(islice(all_rows, count)) for count in listed.sum(1).tolist()]


def _ranks(logits: Tensor, records: np.ndarray) -> Tensor:
    """How many tokens are at least as likely as the one that each record scores."""
    rows, tokens = upload(np.array([records["row"], records["token"]], np.int64), logits.device)
    own = logits.index_select(0, rows)
    return (own >= own.gather(1, tokens[:, None])).sum(1)
