"""Keeps a call with very many samples or prompts from starving the others.

The scheduler serves the oldest sequence first. So, when a step's tokens or the pool's blocks are
short, the calls that want more than an even share have their surplus sequences paused. Those
keep their blocks until others need them, and draw the same tokens when they go on.
"""

import math
from collections.abc import Iterator, Sequence

from kvfork.engine.loop import Engine, Job, TokenSequence

# No share is cut below these parts of a step and of the pool. Ordinary calls do better in order
# of arrival, where few prompts hold blocks at a time and little is computed twice.
SMALLEST_STEP_SHARE, SMALLEST_POOL_SHARE = 1 / 8, 1 / 4

# A job and its prompt's length; and a job's sequence, with the tokens and blocks that it wants.
Work = tuple[Job, int]
Want = tuple[Job, TokenSequence, int, int]


def balance(engine: Engine, calls: Sequence[Sequence[Work]]) -> None:
    """Pause or resume sequences, between two steps. Every call keeps at least one going."""
    scheduler = engine.scheduler
    wants = [list(_wants(engine, call)) for call in calls]
    budget, capacity = scheduler.max_batch_tokens, scheduler.pool.capacity
    max_tokens = _share([sum(w[2] for w in call) for call in wants], budget, SMALLEST_STEP_SHARE)
    max_blocks = _share([sum(w[3] for w in call) for call in wants], capacity, SMALLEST_POOL_SHARE)
    for call in wants:
        tokens = blocks = 0
        for job, sequence, more_tokens, more_blocks in call:
            blocks += more_blocks
            goes = not tokens or (tokens < max_tokens and blocks <= max_blocks)
            tokens += more_tokens
            if goes and not sequence.job:
                engine.submit(sequence, job)
            elif sequence.job and not goes:
                engine.pause(sequence)


def _wants(engine: Engine, call: Sequence[Work]) -> Iterator[Want]:
    size, share = engine.scheduler.block_size, engine.scheduler.tables.share
    for job, prompt in call:
        shared = 0
        for sequence in job.owned:
            # A sample that lost its blocks gets the prompt's back from its siblings.
            tokens = 1 if sequence.length > prompt else sequence.length - sequence.computed
            yield job, sequence, tokens, -(-sequence.length // size) - shared
            shared = prompt // size if share else 0


def _share(demands: list[int], supply: int, smallest: float) -> float:
    """The most that one may take: small demands are met, and the others split the rest."""
    left = supply
    for met, demand in enumerate(sorted(demands) if len(demands) > 1 else ()):
        even = left // (len(demands) - met)
        if demand > even:
            return max(even, supply * smallest)
        left -= demand
    return math.inf
