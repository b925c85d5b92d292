"""What the launches of plain and of packed products share."""

from typing import NamedTuple

from torch import Tensor
from triton import next_power_of_2

from kvfork.models.spec import Activation

ROWS_TOGETHER = 16  # Tiles of rows that go through the outputs side by side.


class Tile(NamedTuple):
    rows: int
    outputs: int  # Gates and values together.
    inputs: int
    warps: int
    stages: int
    described: bool = False
    spread: bool = False  # Each stretch of a packed matrix's inputs has a program of its own.
    resident: int = 1  # So many programs are to have room in a processor's registers.


class Lists(NamedTuple):
    """Each expert's choices, as `expert_kernels.py` numbers them."""

    choices: Tensor  # [expert, place]
    sizes: Tensor
    total: int  # Of all choices, with those of padding.

    def tiles(self, rows: int) -> int:
        """Of so many rows each: enough for any routing."""
        return self.total // rows + min(self.total, len(self.sizes))

    @property
    def padded(self) -> int:
        """The experts, as a kernel counts them. The tuner's fewer then need no other kernel."""
        return max(128, int(next_power_of_2(len(self.sizes))))


def activation_of(activation: Activation | None) -> tuple[str | None, float, float]:
    """As the kernels take it."""
    if activation is None:
        return None, 0.0, 0.0
    return activation.kind, float(activation.alpha), float(activation.limit)
