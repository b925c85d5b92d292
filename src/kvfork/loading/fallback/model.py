"""A transformers model on a backend's blocks, and the proof that it runs there as on its own."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.base import Backend
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.layout import CacheShape
from kvfork.backends.platform import Platform
from kvfork.backends.slots import Array
from kvfork.backends.torch.lora import AdaptedRows
from kvfork.backends.torch.storages import Storages
from kvfork.loading.fallback.lora import HookedAdapters
from kvfork.loading.fallback.network import TRIAL_TOKENS, Network
from kvfork.models.lora import Placed
from kvfork.models.pieces import Piece
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import SharedRuns


class FallbackModel:
    def __init__(self, network: Network, backend: Backend) -> None:
        self.vocab = network.vocab
        self._network = network
        self._backend = backend
        self._logits = torch.empty(0)
        self._states: Tensor | None = None
        self._adapters = HookedAdapters(network.module, network.dtype, network.device)
        self._storages = Storages()

    @torch.no_grad()
    def load(self, pieces: Iterable[Piece]) -> None:
        self._storages.restore()
        targets = self._network.module.state_dict()
        for name, tensor, first, outputs in pieces:
            target = targets[name]
            if outputs is not None:
                target = target[first : first + len(tensor), outputs.start : outputs.stop]
            target.copy_(tensor)

    def release(self) -> None:
        self._storages.release(one for one in self._network.module.parameters() if one.ndim > 1)

    def set_adapter(self, slot: int, adapter: Placed) -> None:
        self._adapters.store.set(slot, adapter)

    def routes(self) -> Array:
        raise ValueError("the transformers fallback does not know which experts were chosen")

    def forward(self, batch: Batch, tokens: Array | None = None) -> None:
        self._backend.prepare(batch)
        outputs = batch.output_rows()
        arrays = batch.tokens, batch.positions(), outputs if len(outputs) else np.zeros(1)
        inputs = [upload(array.astype(np.int64), self._network.device) for array in arrays]
        inputs[0] = inputs[0] if tokens is None else torch.as_tensor(tokens).long()
        handler = _BackendHandler(self._backend, self._network)
        with self._adapters.applied_to(AdaptedRows.of(batch, self._network.device)):
            self._logits, self._states = self._network.run(handler, *inputs)

    def logits(self, first: int, count: int) -> Tensor:
        return self._logits[first : first + count].float()

    def hidden(self, first: int, count: int) -> Tensor:
        if self._states is None:
            name = type(self._network.module).__name__
            raise ValueError(f"{name} has no base model that gives its hidden states")
        return self._states[first : first + count].float()


class _BackendHandler:
    """For one forward pass. A layer of the cache is a call of the attention function."""

    def __init__(self, backend: Backend, network: Network) -> None:
        self._backend = backend
        self._layers = enumerate(network.layers)
        self._size = network.head_size

    def mask(self, **arguments: Any) -> Tensor | None:
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        (layer, params), size = next(self._layers), self._size
        wide_q, wide_k, wide_v = (
            x.contiguous() if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2]))
            for x in (q, k, v)
        )  # Zeros change no score.
        out = self._backend.attend(layer, wide_q, wide_k, wide_v, params)
        return out[..., : v.shape[2]].to(v.dtype)


@torch.inference_mode()
def verify(network: Network, platform: Platform) -> None:
    """Run two sequences in uneven pieces, and compare with the model's own forward pass."""
    # One kind of cache, so that a block's number is its address.
    caches = tuple(replace(one, window=None) for one in network.caches())
    shape = CacheShape(caches, 2, 16, network.dtype)
    model = platform.open_fallback(partial(FallbackModel, network), shape).model
    tokens, expected = (
        network.trial_tokens.cpu().numpy(),
        network.trial_logits[..., : network.vocab],
    )
    actual = torch.empty_like(expected)
    for pieces in ([(0, 0, 3), (1, 0, 2)], [(1, 2, TRIAL_TOKENS), (0, 3, TRIAL_TOKENS)]):
        rows = np.concatenate([tokens[one, start:stop] for one, start, stop in pieces])
        chunks = [(start, stop - start, stop - start) for _, start, stop in pieces]
        ints = partial(np.asarray, dtype=np.int32)
        blocks = {Kind.FULL: ints([one for one, _, _ in pieces])}
        runs = SharedRuns(ints([(0, 1, 1)] * 2), ints([0, 1]), blocks)
        model.forward(Batch(ints(rows), ints(chunks), runs))
        parts = model.logits(0, len(rows)).split([count for _, count, _ in chunks])
        for (one, start, stop), part in zip(pieces, parts, strict=True):
            actual[one, start:stop] = part
    if not expected.isfinite().all():
        raise ValueError("its own logits are not finite, so it cannot be checked")
    # A quantile, since rounding may send a token to another expert. GPUs may use TF32.
    error = ((actual - expected).std(2) / expected.std(2).clamp(min=1e-6)).quantile(0.75)
    tolerance = 0.2 if network.dtype.itemsize == 2 else 3e-4 if actual.is_cpu else 2e-2
    if not error <= tolerance:
        raise ValueError(
            "on shared blocks it does not match its own forward pass: it counts positions "
            "itself, or mixes tokens outside plain attention"
        )
