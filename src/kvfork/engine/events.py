"""What jobs are told of a step. Each event is a function that calls the job, and may raise."""

import math
from collections.abc import Callable

from kvfork.backends.runner import SamplerOutput
from kvfork.engine.job import Action, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.sampling.metadata import NOT_FINITE, SampledToken
from kvfork.sampling.sample import Sample

Event = tuple[Job, Callable[[], list[Action]]]


def checked(sampled: SamplerOutput, some: slice) -> list[SampledToken]:
    if any(map(math.isnan, sampled.logprobs[some])):
        raise FloatingPointError(NOT_FINITE)
    return listed(sampled, some)


def listed(sampled: SamplerOutput, some: slice) -> list[SampledToken]:
    tokens, logprobs, tops, measures = sampled
    return list(zip(tokens[some], logprobs[some], tops[some], measures[some], strict=True))


def settle(job: Job, sequence: TokenSequence, sample: Sample) -> list[Action]:
    sample.settle()
    return job.advance(sequence)


def fail(error: BaseException) -> list[Action]:
    """An event that fails its job's call."""
    if isinstance(error, Exception):
        raise error
    # Such as SystemExit, which would end an event loop that other calls share.
    raise RuntimeError(f"a function that was given to the call raised {error!r}") from error
