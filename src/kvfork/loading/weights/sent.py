"""Which of a PEFT model's tensors are as they were at its last update, and need not be sent."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kvfork.loading.weights.checks import is_sharded

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel


class _Mark(NamedTuple):
    """PyTorch counts a tensor's changes, but not those through `.data`, as PEFT merges."""

    tensor: "weakref.ref[Tensor]"
    counts: tuple[int, int]  # Its changes, and its address.
    cross: Tensor  # A row and a column, so that a change to any other column or row shows.

    @classmethod
    def of(cls, tensor: Tensor) -> "_Mark":
        own = tensor.detach()
        own = own.to_local() if is_sharded(own) else own  # type: ignore[attr-defined]
        counts = 0 if tensor.is_inference() else tensor._version, own.data_ptr()
        if own.ndim < 2 or not own.numel():
            return cls(weakref.ref(tensor), counts, own.clone())
        row, column = own[..., own.shape[-2] // 2, :], own[..., own.shape[-1] // 2]
        return cls(weakref.ref(tensor), counts, torch.cat([row, column], -1))

    def matches(self, old: "_Mark | None") -> bool:
        if old is None or old.tensor() is not self.tensor() or old.counts != self.counts:
            return False
        return torch.equal(old.cross, self.cross)


@dataclass(frozen=True)
class Sent:
    _marks: dict[str, _Mark] = field(default_factory=dict)

    def changed(self, live: "LiveModel") -> tuple[list[str], "Sent"]:
        """The names to send, and what to remember once they have arrived."""
        marks = {name: _Mark.of(live.stored[name]) for name in live.frozen()}
        changes = [
            not (name in marks and marks[name].matches(self._marks.get(name))) for name in live
        ]
        if marks and (shard := next(filter(is_sharded, live.stored.values()), None)) is not None:
            changes = _on_any_rank(changes, shard)
        return [name for name, changed in zip(live, changes, strict=True) if changed], Sent(marks)


def _on_any_rank(flags: list[bool], shard: Any) -> list[bool]:
    """All ranks must gather the same tensors."""
    shared = torch.tensor(flags, dtype=torch.int32, device=shard.device)
    for group in shard.device_mesh.get_all_groups():
        torch.distributed.all_reduce(shared, group=group)
    return [count > 0 for count in shared.tolist()]
