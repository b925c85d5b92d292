"""The kinds of cache that layers keep, and what each takes."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

# The one that a sequence writes, and the one that its siblings are still to start from.
STATES_TO_FINISH = 2


class Kind(IntEnum):
    FULL = 0  # Keys and values of every position.
    WINDOW = 1  # Those of the latest positions.
    STATE = 2  # One recurrent state, which each token overwrites.


Copy = tuple[Kind, int, int]  # The addresses of its source and its target.


@dataclass(frozen=True)
class CacheBytes:
    """Of all the layers of each kind together. A model has windows or states, and not both."""

    block: int = 1
    window_block: int = 0
    state: int = 0
    window: int = 0  # In tokens: the longest of any layer that has one.

    @cached_property
    def hybrid(self) -> Kind | None:
        """The kind whose cache does not grow with a sequence, if there is one."""
        return Kind.STATE if self.state else Kind.WINDOW if self.window_block else None

    @cached_property
    def whole_block(self) -> int:
        """A block of every layer that has blocks."""
        return self.block + self.window_block

    def of(self, kind: Kind) -> int:
        return (self.block, self.window_block, self.state)[kind]

    def sequence(self, blocks: int, block_size: int) -> int:
        """About what one sequence takes between steps, if it shares nothing."""
        window_blocks = min(blocks, -(-self.window // block_size) + 1)
        return blocks * self.block + window_blocks * self.window_block + self.state

    def pool(self, num_blocks: int) -> int:
        """Room for that many blocks of every layer, and for the states of one sequence."""
        return num_blocks * self._unit + STATES_TO_FINISH * self.state

    def blocks_within(self, size: int) -> int:
        return (size - self.pool(0)) // self._unit

    def blocks_for_states(self, states: int) -> int:
        return -(-states * self.state // self._unit)

    @property
    def _unit(self) -> int:
        return self.whole_block or self.state  # With no attention at all, a state stands in.
