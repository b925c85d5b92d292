"""From the arguments of a public method to a call that the engine can run."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from kvfork.arguments.checks import flag, number
from kvfork.backends.batch import Reading
from kvfork.client import inputs
from kvfork.client.forest import Node, descendants_first
from kvfork.client.jobs import Jobs, SampleJob, VoteJob
from kvfork.engine.call import Call
from kvfork.engine.job import Job
from kvfork.engine.jobs.beam import BeamJob
from kvfork.engine.jobs.read import ReadJob
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.grading.voting import Answering
from kvfork.outputs import Result, Vote
from kvfork.params import (
    MOST_VOTES,
    BeamSearchParams,
    SamplingParams,
    check_confidence,
    samples_drawn,
)

T = TypeVar("T")


class ResultCall(Call, Generic[T]):
    """One whose caller wants something made of its jobs, once they are done."""

    def __init__(self, jobs: Sequence[Job], result: Callable[[], T]) -> None:
        super().__init__(jobs)
        self._result = result

    def result(self) -> T:
        return self._result()


def generate(limits: Limits, prompts: list[TokenPrompt], params: Any) -> ResultCall[list[Result]]:
    each = inputs.one_each(params, len(prompts), SamplingParams)
    jobs = inputs.each("prompt", Jobs(limits).sample, prompts, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def chat(
    limits: Limits, conversations: Sequence[Any], params: Any, prompt: Callable[[Any], TokenPrompt]
) -> ResultCall[list[Result]]:
    maker, each = Jobs(limits), inputs.one_each(params, len(conversations), SamplingParams)

    def job(conversation: Any, one: SamplingParams) -> SampleJob:
        return maker.sample(prompt(conversation), one)

    jobs = inputs.each("conversation", job, conversations, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def stream(limits: Limits, prompt: TokenPrompt, params: Any, stopped: Container[int]) -> Call:
    [params] = inputs.one_each(params, 1, SamplingParams)
    if samples_drawn(params) > params.n:
        raise ValueError("best_of cannot be streamed: the best are known only at the end")
    return Call([Jobs(limits, stream=True, stopped=stopped).sample(prompt, params)])


def beam_search(
    limits: Limits, prompts: list[TokenPrompt], params: Any
) -> ResultCall[list[Result]]:
    each = inputs.one_each(params, len(prompts), BeamSearchParams)
    jobs = inputs.each("prompt", partial(BeamJob, limits), prompts, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def vote(
    limits: Limits,
    prompts: list[TokenPrompt],
    answer: Answering,
    params: Any,
    confidence: Any,
    merge: Any,
) -> ResultCall[list[Vote]]:
    params = SamplingParams(n=MOST_VOTES) if params is None else params
    each = inputs.one_each(params, len(prompts), SamplingParams)
    if answer.weight == "confidence":  # Equal params stay one object, which is resolved once.
        lacking = {id(one): one for one in each if one.min_confidence is None}
        measured = {key: replace(one, min_confidence=0) for key, one in lacking.items()}
        each = [measured.get(id(one), one) for one in each]
    limits = replace(limits, merge=flag("merge", merge))
    maker = Jobs(limits, vote=(answer, check_confidence(confidence)))
    jobs = cast(list[VoteJob], inputs.each("prompt", maker.sample, prompts, each))
    return ResultCall(jobs, lambda: [job.vote() for job in jobs])


def logprobs(
    limits: Limits, nodes: list[Node], continuations: Any, temperature: object
) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.tokenizer, continuations)
    if len(nodes) != len(tokens):
        raise ValueError(f"got {len(tokens)} continuations for {len(nodes)} branches")
    heat = max(number("temperature", temperature, high=1e6, above=0), 1e-30)  # Not 0 in float32.
    by_node: dict[Node, list[list[int]]] = {}
    for node, one in zip(nodes, tokens, strict=True):
        by_node.setdefault(node, []).append(one)
    jobs = {
        node: Jobs(limits).score(node.as_prompt(), some, heat) for node, some in by_node.items()
    }

    def result() -> list[list[float]]:
        scores = {node: iter(job.scores) for node, job in jobs.items()}
        return [[logprob for _, logprob, _ in next(scores[node])] for node in nodes]

    return ResultCall(list(jobs.values()), result)


def score(limits: Limits, nodes: list[Node], continuations: Any) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.tokenizer, continuations)
    jobs = [Jobs(limits).score(node.as_prompt(), tokens) for node in nodes]
    return ResultCall(
        jobs, lambda: [[math.fsum(token[1] for token in one) for one in job.scores] for job in jobs]
    )


def next_logits(nodes: list[Node]) -> ResultCall[list[Tensor]]:
    """For branches that nobody else is using."""
    jobs = [ReadJob(node.as_prompt(), "logits", borrow=True) for node in nodes]
    return ResultCall(jobs, lambda: [job.row for job in jobs])


def next_logprobs(limits: Limits, nodes: list[Node]) -> ResultCall[Tensor]:
    limits.need_logits()
    call = _read(nodes, "logits", limits.tokenizer.vocab)
    return ResultCall(call.jobs, lambda: call.result().log_softmax(1))


def hidden_states(nodes: list[Node]) -> ResultCall[Tensor]:
    return _read(nodes, "hidden", 0)


def _read(nodes: list[Node], reading: Reading, width: int) -> ResultCall[Tensor]:
    """With no branches, the result has no rows of that `width`."""
    jobs = {node: ReadJob(node.as_prompt(), reading) for node in nodes}
    distinct = list(jobs)
    return ResultCall(
        [jobs[distinct[index]] for index in descendants_first(distinct)],
        lambda: torch.stack([jobs[node].row for node in nodes]) if nodes else torch.empty(0, width),
    )
