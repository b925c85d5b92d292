"""The portable backend, in PyTorch operators."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch import int8_cache
from kvfork.backends.torch.key_runs import key_runs
from kvfork.backends.torch.parts import Angles, Heads
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.torch.weights import Norm
from kvfork.models.cache import KeysValues
from kvfork.scheduler.kinds import Kind

# These bound the temporary scores and gathered keys, whatever the step's size.
MAX_RUN_KEYS = 1024
MAX_STACK_SCORES = 1 << 19
MAX_STACK_KEYS = 1 << 14


@dataclass(frozen=True)
class _Part:
    """Some keys of a run."""

    rows: np.ndarray
    offset: int
    start: int
    stop: int


@dataclass(frozen=True)
class _Stack:
    """Runs of about one size, padded to attend as one batched product."""

    rows: torch.Tensor  # [run, query]
    # [run, key]: its block's address, and its place there. Padding repeats a key: 0 x NaN is NaN.
    keys: tuple[torch.Tensor, ...]
    ages: torch.Tensor  # [run, query, key]: how far back the key is; negative if unseen.


class TorchBackend(TensorCache):
    name = arithmetic = "torch"

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        super().__init__(shape, device)
        self._batch: Batch | None = None
        self._written: dict[Kind, tuple[torch.Tensor, ...]] = {}
        self._stacks: dict[tuple[Kind, int | None], list[_Stack]] = {}
        sizes = {one.head_size for one in shape.layers if isinstance(one, KeysValues)}
        self._spreadings = {
            size: int8_cache.spreading(size).to(device) for size in sizes if shape.quantised
        }

    def prepare(self, batch: Batch) -> None:
        self._batch, self._stacks = batch, {}

    def rotate_and_attend(
        self, heads: Heads, qkv: torch.Tensor, angles: Angles | None, positions: torch.Tensor
    ) -> torch.Tensor:
        (q, gates, k, v), (q_norm, k_norm, v_norm) = heads.split(qkv), heads.norms
        q = _rotated(q, q_norm, angles)
        if k is not None and v is not None:
            k, v = _rotated(k, k_norm, angles), _rotated(v, v_norm, None)
        if heads.spec.query_growth:
            beta, period = heads.spec.query_growth
            q = q * (1 + beta * (positions // period).float().log1p())[:, None, None]
        out = self.attend(heads.layer, q, k, v, heads.params, heads.sinks)
        return out if gates is None else out * gates.float().sigmoid()

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        params: AttentionParams,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """With no `k` and `v`, it reads what the layer has written already."""
        (keys, values), cache = self.keys_values(layer), self.attended(layer)
        if (reach := (cache.kind, params.window)) not in self._stacks:
            self._stacks[reach] = self._stack_runs(*reach)
        if k is not None and v is not None:
            self._store(layer, k, v)
        queries = q.float().unflatten(1, (cache.kv_heads, -1)) * params.scale
        if (scales := self.scales(layer)) is not None:
            queries = queries @ self._spreadings[cache.head_size]

        # Each query's largest score, sum of weights and weighted values so far. The floor is
        # finite, so that a query which has seen no key yet merges without a NaN.
        top = torch.full_like(queries[..., :1], torch.finfo(torch.float32).min)
        weight, total = torch.zeros_like(top), torch.zeros_like(queries)
        if sinks is not None:
            top.copy_(sinks.view(top.shape[1:]))
            weight.fill_(1)
        for stack in self._stacks[reach]:
            k, v = keys[stack.keys], values[stack.keys]
            if scales is not None:
                of_keys, of_values = scales[stack.keys].float().split(1, 3)
                k, v = k * of_keys, v * of_values
            scores = torch.einsum("rqhgd,rkhd->rqhgk", queries[stack.rows], k.float())
            if params.softcap:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            unseen = stack.ages < 0
            if params.window:
                unseen |= stack.ages >= params.window
            scores.masked_fill_(unseen[:, :, None, None], -torch.inf)

            rows, tops = stack.rows.flatten(), scores.amax(-1, keepdim=True).flatten(0, 1)
            new_top = top.scatter_reduce(0, rows.view(-1, 1, 1, 1).expand_as(tops), tops, "amax")
            weights, fade = scores.sub_(new_top[stack.rows]).exp_(), (top - new_top).exp()
            added = torch.einsum("rqhgk,rkhd->rqhgd", weights, v.float())
            weight.mul_(fade).index_add_(0, rows, weights.sum(-1, keepdim=True).flatten(0, 1))
            total.mul_(fade).index_add_(0, rows, added.flatten(0, 1))
            top = new_top
        return (total / weight).flatten(1, 2).to(q.dtype)

    def _store(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        (keys, values), cache = self.keys_values(layer), self.attended(layer)
        places = self._written[cache.kind]
        if (scales := self.scales(layer)) is not None:
            both = torch.stack([k.float() @ self._spreadings[cache.head_size], v.float()], 2)
            codes, scales[places] = int8_cache.encode(both)
            k, v = codes.unbind(2)
        keys[places], values[places] = k.to(keys.dtype), v.to(keys.dtype)

    def _stack_runs(self, kind: Kind, window: int | None) -> list[_Stack]:
        assert self._batch, "prepare comes first"
        positions, size, alike = self._batch.positions(), self.shape.block_size, defaultdict(list)
        runs = key_runs(self._batch, size, kind, window)
        places = np.array([runs.written, positions % size], np.int64)
        self._written[kind] = upload(places, self.device).unbind()
        done = 0
        for first, stop, offset, count in np.stack(runs[:4], 1).tolist():
            rows = runs.rows[done : (done := done + count)]
            for start in range(first, stop, MAX_RUN_KEYS):
                part = _Part(rows, offset, start, min(stop, start + MAX_RUN_KEYS))
                alike[_power_of_two(count), _power_of_two(max(part.stop - start, 64))].append(part)
        stacks = []
        for (queries, keys), parts in alike.items():
            most = max(1, min(MAX_STACK_SCORES // (queries * keys), MAX_STACK_KEYS // keys))
            for first in range(0, len(parts), most):
                stacks.append(self._stack(parts[first : first + most], runs.addresses, positions))
        return stacks

    def _stack(self, runs: list[_Part], addresses: np.ndarray, positions: np.ndarray) -> _Stack:
        queries = np.arange(max(len(run.rows) for run in runs))
        keys = np.arange(max(run.stop - run.start for run in runs))
        rows, blocks, places, ages = [], [], [], []
        for run in runs:
            rows.append(run.rows[np.minimum(queries, len(run.rows) - 1)])
            at = np.minimum(run.start + keys, run.stop - 1)
            blocks.append(addresses[run.offset + at // self.shape.block_size])
            places.append(at % self.shape.block_size)
            ages.append(positions[rows[-1], None] - at.astype(np.int32))
            ages[-1][len(run.rows) :] = ages[-1][:, run.stop - run.start :] = -1
        return _Stack(
            upload(np.stack(rows).astype(np.int64), self.device),
            upload(np.array([blocks, places], np.int64), self.device).unbind(),
            upload(np.stack(ages), self.device),
        )


def _rotated(x: torch.Tensor, norm: Norm | None, angles: Angles | None) -> torch.Tensor:
    x = norm(x) if norm else x
    if not angles:
        return x
    (cos, sin), pairs = angles, angles[0].shape[2]
    a, b, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], 2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
