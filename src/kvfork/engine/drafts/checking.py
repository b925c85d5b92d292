"""Gives samples that have a slot the tokens that equal their drafts, and the first that does not.

The loop here makes no call for a sample that only goes on decoding.
"""

from functools import partial

from kvfork.backends.runner import SamplerOutput
from kvfork.engine.events import Event, listed, settle
from kvfork.engine.job import Accept, Action, Fail, Job
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.slots import Slots
from kvfork.sampling.sample import Sample
from kvfork.scheduler.sequence import Counted

# A sequence, its sample, the number of its first token among the step's, and its draft.
Drafted = tuple[TokenSequence, Sample, int, list[int]]


def check_drafts(
    drafted: list[Drafted], sampled: SamplerOutput, slots: Slots
) -> tuple[Counted, list[Event]]:
    """How many drafts each has accepted, unless an event is to find that out."""
    (tokens, logprobs, tops, measures), accepted, events = sampled, Counted(), list[Event]()
    for sequence, sample, first, draft in drafted:
        if sequence.sample is not sample:  # It has ended or been cancelled meanwhile.
            continue
        job: Job = sequence.request  # type: ignore[assignment]
        last = first
        for token in draft:
            sound = logprobs[last] == logprobs[last]
            if token != tokens[last] or token in sample.stop_tokens or not sound:
                break
            last += 1
        drawn = slice(first, last + 1)
        sequence.in_flight -= 1
        if sample.resolved.penalised and sample.slot and last > first:
            slots.count(sample.slot, tokens[first + 1 : last + 1])
        if sample.checks_every_token:
            events += [(job, partial(_settle_each, job, sequence, sample, sampled, drawn))]
            continue
        sequence.tail += tokens[drawn]
        sequence.length += 1 + last - first
        sample.tokens += tokens[drawn]
        sample.logprobs += logprobs[drawn]
        if sample.lists_top:
            sample.top_logprobs += tops[drawn]
        if sample.measured:
            sample.measures += measures[drawn]
        accepted += [(sequence, last - first)]
        ends = sequence.length > sample.last_position or tokens[last] in sample.stop_tokens
        if ends or logprobs[last] != logprobs[last]:
            events += [(job, partial(settle, job, sequence, sample))]
    return accepted, events


def _settle_each(
    job: Job, sequence: TokenSequence, sample: Sample, sampled: SamplerOutput, drawn: slice
) -> list[Action]:
    """One token at a time, as with no draft, since any of them may end the sample."""
    actions, before = list[Action](), sequence.length
    for token in listed(sampled, drawn):
        sequence.push(token[0])
        try:
            sample.accept(token)
        except Exception as error:
            return [*actions, Fail(error)]
        actions += job.advance(sequence)
        if sample.finish_reason:
            break
    return [Accept(sequence, sequence.length - before - 1), *actions]
