"""At which positions a recurrent state is worth keeping."""

from enum import Enum, auto

from kvfork.scheduler.sequence import Sequence

MOST_RECOMPUTED = 1024  # Tokens, after a rewind.
# A chat's next turn may leave out the last few tokens of a prompt, which opened the reply.
_AT_PROMPT_END = 2


class Mark(Enum):
    """Why a state is kept. But for lasting ones, the next of its sort takes its place."""

    LASTING = auto()
    BOUNDARY = auto()  # A sample's latest full block, since it may end at any token.
    START = auto()  # Where a branch stood before it grew.
    PLACEHOLDER = auto()  # Where a branch stays if the placeholder turns out to end it.


def lasting_interval(block_size: int) -> int:
    return max(1, MOST_RECOMPUTED // block_size) * block_size


def marks_for(
    sequence: Sequence, stop: int, block_size: int, *, prefix_cache: bool
) -> dict[int, Mark]:
    """For a chunk, from the position before its first token to that after its last."""
    assert sequence.request
    start, prompt = sequence.computed, sequence.prompt_length
    marks: dict[int, Mark] = {}
    lasting: list[int] = []
    if sequence.rewinds:
        marks[prompt - 1] = Mark.START
        if (
            sequence.checkpoint
            and sequence.checkpoint.before
            and sequence.checkpoint.before.computed == start
        ):
            marks[start] = Mark.START
    if sequence.request.width > 1 and start == prompt:  # The samples fork here.
        lasting.append(start)
    if prefix_cache or sequence.rewinds:
        interval = lasting_interval(block_size)
        lasting += range(start + -start % interval, stop + 1, interval)
    if prefix_cache and sequence.length - start > 1:
        last = prompt - prompt % block_size
        lasting += sequence.junction, *range(last, 0, -block_size)[:_AT_PROMPT_END]
    if prefix_cache:  # Where decoding has filled a block, or is about to.
        first = sequence.length if sequence.length - start > 1 else start + (start <= prompt)
        boundaries = range(first + -first % block_size, stop + 1, block_size)
        marks = dict.fromkeys(boundaries, Mark.BOUNDARY) | marks
    if sequence.rewinds and sequence.in_flight:
        marks.setdefault(start, Mark.PLACEHOLDER)
    marks.update(dict.fromkeys(lasting, Mark.LASTING))
    return {at: marks[at] for at in sorted(marks) if at and start <= at <= stop}
