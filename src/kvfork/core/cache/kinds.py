"""The kinds of cache that layers keep, and what each takes."""

from dataclasses import dataclass
from enum import IntEnum

# The one that a sequence writes, and the one that its siblings are still to start from.
STATES_TO_FINISH = 2


class Kind(IntEnum):
    FULL = 0  # Keys and values of every position.
    WINDOW = 1  # Those of the latest positions.
    STATE = 2  # One recurrent state, which each token overwrites.


@dataclass(frozen=True)
class CacheBytes:
    """Of all the layers of each kind together. A model has windows or states, and not both."""

    block: int = 1
    window_block: int = 0
    state: int = 0
    window: int = 0  # In tokens: the longest of any layer that has one.

    @property
    def bounded(self) -> Kind | None:
        """The kind whose cache does not grow with a sequence, if there is one."""
        return Kind.STATE if self.state else Kind.WINDOW if self.window_block else None

    def of(self, kind: Kind) -> int:
        return (self.block, self.window_block, self.state)[kind]

    def pool(self, num_blocks: int) -> int:
        """Room for that many blocks of every layer, and for the states of one sequence."""
        return num_blocks * (self.block + self.window_block) + STATES_TO_FINISH * self.state

    def blocks_within(self, size: int) -> int:
        return (size - self.pool(0)) // (self.block + self.window_block)
