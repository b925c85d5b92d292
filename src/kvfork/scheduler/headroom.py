"""The room that admission leaves for samples to grow in."""

from kvfork.scheduler.kinds import CacheBytes
from kvfork.scheduler.sequence import Request, Sequence

_MEMORY = 32  # Samples over which the mean length of an output is taken.


class Headroom:
    """Sharing lets n times as many samples in, and they would soon take each other's blocks.

    So each counts for half of the tokens that it may be expected to add: as some end, the others
    grow into their room. That is at least a block, and at most what sharing saved it. The guess is
    from the samples that have ended. `max_tokens` says too little, and a trace does not have it.

    Samples that are still to fork also count for their states.
    """

    def __init__(self, block_size: int, sizes: CacheBytes) -> None:
        self._sizes = sizes
        self._block_size = block_size
        self._mean = 0.0
        self._observed = 0

    def observe(self, sequence: Sequence, request: Request) -> None:
        """Learn from a sequence that has ended."""
        self._observed = min(self._observed + 1, _MEMORY)
        self._mean += (sequence.length - request.prompt_length - self._mean) / self._observed

    def most(self, sequences: int) -> float:
        """A bound on the bytes to leave for that many sequences."""
        blocks = max(1, self._mean / 2 / self._block_size)
        return sequences * (blocks * self._sizes.whole_block + self._sizes.state)

    def bytes(self, newcomer: Sequence, request: Request, running: list[Request]) -> int:
        tokens, states = self._growth(newcomer, request, 1), _forks_ahead(newcomer, request)
        for other in running:
            if other.width > 1:
                first = next(iter(other.running))
                tokens += self._growth(first, other, len(other.running))
                states += _forks_ahead(first, other)
        return int(tokens / self._block_size) * self._sizes.whole_block + states * self._sizes.state

    def _growth(self, sequence: Sequence, request: Request, count: int) -> float:
        """Of `count` sequences like this one; or of all that it will fork into."""
        drawn, saved = (
            sequence.length - request.prompt_length,
            request.prompt_length * (1 - 1 / request.width),
        )
        each = min(max((self._mean - drawn) / 2, self._block_size), saved)
        return each * (count if drawn else request.width)


def _forks_ahead(sequence: Sequence, request: Request) -> int:
    return request.width if request.width > 1 and sequence.length == request.prompt_length else 0
