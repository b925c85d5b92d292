"""From the arguments of a public method to a call that the engine can run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kvfork.client import inputs
from kvfork.client.forest import Node, descendants_first
from kvfork.core.checks import flag, number
from kvfork.engine.call import Call
from kvfork.engine.job import Job, Reading
from kvfork.engine.jobs.beam import BeamJob
from kvfork.engine.jobs.read import ReadJob
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.jobs.score import ScoreJob
from kvfork.engine.jobs.vote import VoteJob
from kvfork.engine.limits import Limits
from kvfork.engine.origin import Origin
from kvfork.outputs import Answering, Result, Vote
from kvfork.params import (
    MOST_VOTES,
    BeamSearchParams,
    SamplingParams,
    check_confidence,
    samples_drawn,
)
from kvfork.sampling import seeds
from kvfork.text.reader import chat_prompt
from kvfork.text.tools import ToolUse

T = TypeVar("T")


class ResultCall(Call, Generic[T]):
    """One whose caller wants something made of its jobs, once they are done."""

    def __init__(self, jobs: Sequence[Job], result: Callable[[], T]) -> None:
        super().__init__(jobs)
        self._result = result

    def result(self) -> T:
        return self._result()


def generate(limits: Limits, origins: list[Origin], params: Any) -> ResultCall[list[Result]]:
    each, numbering = inputs.one_each(params, len(origins), SamplingParams), seeds.Numbering()
    jobs = inputs.each("prompt", lambda p, one: SampleJob(limits, p, one, numbering), origins, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def chat(
    limits: Limits, conversations: Any, params: Any, options: Mapping[str, Any], use: ToolUse
) -> ResultCall[list[Result]]:
    batch, numbering = inputs.conversations(conversations), seeds.Numbering()

    def job(messages: Any, one: SamplingParams) -> SampleJob:
        return SampleJob(limits, chat_prompt(limits.codec, messages, options, use), one, numbering)

    each = inputs.one_each(params, len(batch), SamplingParams)
    jobs = inputs.each("conversation", job, batch, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def stream(limits: Limits, origin: Origin, params: Any) -> Call:
    [params] = inputs.one_each(params, 1, SamplingParams)
    if samples_drawn(params) > params.n:
        raise ValueError("best_of cannot be streamed: the best are known only at the end")
    return Call([SampleJob(limits, origin, params, seeds.Numbering(), stream=True)])


def beam_search(limits: Limits, origins: list[Origin], params: Any) -> ResultCall[list[Result]]:
    each = inputs.one_each(params, len(origins), BeamSearchParams)
    jobs = inputs.each("prompt", partial(BeamJob, limits), origins, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def vote(
    limits: Limits,
    origins: list[Origin],
    answer: Answering,
    params: Any,
    confidence: Any,
    merge: Any,
) -> ResultCall[list[Vote]]:
    params = SamplingParams(n=MOST_VOTES) if params is None else params
    each = inputs.one_each(params, len(origins), SamplingParams)
    limits, numbering = replace(limits, merge=flag("merge", merge)), seeds.Numbering()
    rule = answer, check_confidence(confidence)
    jobs = inputs.each(
        "prompt", lambda origin, one: VoteJob(limits, origin, one, numbering, *rule), origins, each
    )
    return ResultCall(jobs, lambda: [job.vote() for job in jobs])


def logprobs(
    limits: Limits, nodes: list[Node], continuations: Any, temperature: object
) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.codec, continuations)
    if len(nodes) != len(tokens):
        raise ValueError(f"got {len(tokens)} continuations for {len(nodes)} branches")
    heat = max(number("temperature", temperature, high=1e6, above=0), 1e-30)  # Not 0 in float32.
    by_node: dict[Node, list[list[int]]] = {}
    for node, one in zip(nodes, tokens, strict=True):
        by_node.setdefault(node, []).append(one)
    jobs = {node: _score_job(limits, node, some, heat) for node, some in by_node.items()}

    def result() -> list[list[float]]:
        picks = {node: iter(job.picks) for node, job in jobs.items()}
        return [[pick[1] for pick in next(picks[node])] for node in nodes]

    return ResultCall(list(jobs.values()), result)


def score(limits: Limits, nodes: list[Node], continuations: Any) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.codec, continuations)
    jobs = [_score_job(limits, node, tokens, 1.0) for node in nodes]
    return ResultCall(
        jobs, lambda: [[math.fsum(pick[1] for pick in one) for one in job.picks] for job in jobs]
    )


def next_logits(nodes: list[Node]) -> ResultCall[list[Tensor]]:
    """For branches that nobody else is using."""
    jobs = [ReadJob(node.origin(), "logits", borrow=True) for node in nodes]
    return ResultCall(jobs, lambda: [job.row for job in jobs])


def next_logprobs(limits: Limits, nodes: list[Node]) -> ResultCall[Tensor]:
    call = _read(nodes, "logits", limits.codec.vocab)
    return ResultCall(call.jobs, lambda: call.result().log_softmax(1))


def hidden_states(nodes: list[Node]) -> ResultCall[Tensor]:
    return _read(nodes, "hidden", 0)


def _read(nodes: list[Node], reading: Reading, width: int) -> ResultCall[Tensor]:
    """With no branches, the result has no rows of that `width`."""
    jobs = {node: ReadJob(node.origin(), reading) for node in nodes}
    distinct = list(jobs)
    return ResultCall(
        [jobs[distinct[index]] for index in descendants_first(distinct)],
        lambda: torch.stack([jobs[node].row for node in nodes]) if nodes else torch.empty(0, width),
    )


def _score_job(limits: Limits, node: Node, tokens: list[list[int]], temperature: float) -> ScoreJob:
    origin = node.origin()
    limits.check_length(origin.tokens.length, max(map(len, tokens), default=0))
    return ScoreJob(origin, tokens, temperature=temperature)
