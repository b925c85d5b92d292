"""The portable backend, in PyTorch operators."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch.runs import KeyRun, find_runs
from kvfork.backends.torch.tensor_cache import TensorCache, row_slots

# These bound the temporary scores and gathered keys, whatever the step's size.
MAX_RUN_KEYS = 1024
MAX_STACK_SCORES = 1 << 19
MAX_STACK_KEYS = 1 << 14


@dataclass(frozen=True)
class _Stack:
    """Runs of about one size, padded to attend as one batched product."""

    rows: torch.Tensor  # [run, query]
    slots: torch.Tensor  # [run, key]; padding repeats a written slot, since 0 x NaN is NaN.
    ages: torch.Tensor  # [run, query, key]: how far back the key is; negative if unseen.


class TorchBackend(TensorCache):
    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        super().__init__(shape, device)
        self.name = "torch"
        self._slots = torch.empty(0)
        self._stacks: list[_Stack] = []

    def prepare(self, batch: Batch) -> None:
        size, positions = self.shape.block_size, batch.positions()
        self._slots = upload(row_slots(batch, size), self.device)
        alike = defaultdict(list)
        for run in find_runs(batch, size):
            for start in range(run.start, run.stop, MAX_RUN_KEYS):
                part = replace(run, start=start, stop=min(run.stop, start + MAX_RUN_KEYS))
                keys = max(part.stop - start, 64)
                alike[_power_of_two(len(run.rows)), _power_of_two(keys)].append(part)
        self._stacks = []
        for (queries, keys), runs in alike.items():
            most = max(1, min(MAX_STACK_SCORES // (queries * keys), MAX_STACK_KEYS // keys))
            for first in range(0, len(runs), most):
                self._stacks.append(self._stack(runs[first : first + most], positions))

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        keys, values = self.cache[layer]
        keys[self._slots], values[self._slots] = k.to(keys.dtype), v.to(keys.dtype)
        queries = q.float().unflatten(1, (self.shape.kv_heads, -1)) * params.scale

        # Each query's largest score, sum of weights and weighted values so far. The floor is
        # finite, so that a query which has seen no key yet merges without a NaN.
        top = torch.full_like(queries[..., :1], torch.finfo(torch.float32).min)
        weight, total = torch.zeros_like(top), torch.zeros_like(queries)
        for stack in self._stacks:
            scores = torch.einsum(
                "rqhgd,rkhd->rqhgk", queries[stack.rows], keys[stack.slots].float()
            )
            if params.softcap:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            unseen = stack.ages < 0
            if params.window:
                unseen |= stack.ages >= params.window
            scores.masked_fill_(unseen[:, :, None, None], -torch.inf)

            rows, tops = stack.rows.flatten(), scores.amax(-1, keepdim=True).flatten(0, 1)
            new_top = top.scatter_reduce(0, rows.view(-1, 1, 1, 1).expand_as(tops), tops, "amax")
            weights, fade = scores.sub_(new_top[stack.rows]).exp_(), (top - new_top).exp()
            added = torch.einsum("rqhgk,rkhd->rqhgd", weights, values[stack.slots].float())
            weight.mul_(fade).index_add_(0, rows, weights.sum(-1, keepdim=True).flatten(0, 1))
            total.mul_(fade).index_add_(0, rows, added.flatten(0, 1))
            top = new_top
        return (total / weight).flatten(1, 2).to(q.dtype)

    def _stack(self, runs: list[KeyRun], positions: np.ndarray) -> _Stack:
        queries = np.arange(max(len(run.rows) for run in runs))
        keys = np.arange(max(run.stop - run.start for run in runs))
        rows, slots, ages = [], [], []
        for run in runs:
            rows.append(run.rows[np.minimum(queries, len(run.rows) - 1)])
            at = np.minimum(run.start + keys, run.stop - 1)
            slots.append(_slots(run.table, at, self.shape.block_size))
            ages.append(positions[rows[-1], None] - at.astype(np.int32))
            ages[-1][len(run.rows) :] = ages[-1][:, run.stop - run.start :] = -1
        return _Stack(
            upload(np.stack(rows).astype(np.int64), self.device),
            upload(np.stack(slots), self.device),
            upload(np.stack(ages), self.device),
        )


def _slots(table: np.ndarray, positions: np.ndarray, block_size: int) -> np.ndarray:
    blocks: np.ndarray = table[positions // block_size].astype(np.int64)
    return np.asarray(blocks * block_size + positions % block_size)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
