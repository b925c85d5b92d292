"""From the arguments of a public method to a call that the engine can run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from kvfork.client import inputs
from kvfork.client.forest import BranchState, Forest, Node, descendants_first
from kvfork.core.checks import number
from kvfork.engine.call import Call
from kvfork.engine.job import Job
from kvfork.engine.jobs.beam import BeamJob
from kvfork.engine.jobs.extend import ExtendJob
from kvfork.engine.jobs.logits import LogitsJob
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.jobs.score import ScoreJob
from kvfork.engine.limits import Limits
from kvfork.outputs import Output, Result
from kvfork.params import BeamSearchParams, SamplingParams, samples_drawn
from kvfork.sampling import seeds
from kvfork.sampling.sample import Sample

T = TypeVar("T")


class ResultCall(Call, Generic[T]):
    """One whose caller wants something made of its jobs, once they are done."""

    def __init__(self, jobs: Sequence[Job], result: Callable[[], T]) -> None:
        super().__init__(jobs)
        self._result = result

    def result(self) -> T:
        return self._result()


def generate(limits: Limits, prompts: Any, params: Any) -> ResultCall[list[Result]]:
    tokens, numbering = inputs.encode_prompts(limits.codec, prompts), seeds.Numbering()
    each = inputs.one_each(params, len(tokens), SamplingParams)
    jobs = inputs.each("prompt", lambda p, one: SampleJob(limits, p, one, numbering), tokens, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def stream(limits: Limits, prompt: Any, params: Any) -> Call:
    [params] = inputs.one_each(params, 1, SamplingParams)
    if samples_drawn(params) > params.n:
        raise ValueError("best_of cannot be streamed: the best are known only at the end")
    tokens = inputs.encode(limits.codec, prompt, {})
    return Call([SampleJob(limits, tokens, params, seeds.Numbering(), stream=True)])


def beam_search(limits: Limits, prompts: Any, params: Any) -> ResultCall[list[Result]]:
    tokens = inputs.encode_prompts(limits.codec, prompts)
    each = inputs.one_each(params, len(tokens), BeamSearchParams)
    jobs = inputs.each("prompt", lambda prompt, one: BeamJob(limits, prompt, one), tokens, each)
    return ResultCall(jobs, lambda: [job.result() for job in jobs])


def logprobs(
    limits: Limits, nodes: list[Node], continuations: Any, temperature: object
) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.codec, continuations)
    if len(nodes) != len(tokens):
        raise ValueError(f"got {len(tokens)} continuations for {len(nodes)} branches")
    heat = max(number("temperature", temperature, high=1e6, above=0), 1e-30)  # Not 0 in float32.
    jobs = [_score_job(limits, *pair, heat) for pair in zip(nodes, tokens, strict=True)]
    return ResultCall(jobs, lambda: [[pick[1] for pick in job.picks] for job in jobs])


def score(limits: Limits, nodes: list[Node], continuations: Any) -> ResultCall[list[list[float]]]:
    tokens = inputs.encode_continuations(limits.codec, continuations)
    rows = [[_score_job(limits, node, one, 1.0) for one in tokens] for node in nodes]
    return ResultCall(
        [job for row in rows for job in row],
        lambda: [[math.fsum(pick[1] for pick in job.picks) for job in row] for row in rows],
    )


def next_logits(nodes: list[Node]) -> ResultCall[list[Tensor]]:
    """For branches that nobody else is using."""
    jobs = [LogitsJob(node.sequence, node.state.tokens) for node in nodes]
    return ResultCall(jobs, lambda: [job.logits for job in jobs])


class ExtendCall(ResultCall[list[Output]]):
    """Its branches are locked while it runs, and get their new tokens only when it returns."""

    def __init__(self, forest: Forest, nodes: list[Node], params: Any) -> None:
        if len(set(nodes)) < len(nodes):
            raise ValueError("a branch appears twice in the call: fork it to extend it twice")
        Call.__init__(self, ())
        self._forest = forest
        self._nodes = nodes
        self._params = inputs.one_each(params, len(nodes), SamplingParams)
        # Now, since `begin` may run on an event loop.
        self._shapes = inputs.each("branch", forest.limits.shape, self._params)
        self._numbering = seeds.Numbering()
        self._parts: list[tuple[ExtendJob, seeds.Path]] = []
        self._replaced: list[tuple[Node, BranchState]] = []

    def begin(self) -> None:
        nodes = self._nodes
        self._parts = inputs.each("branch", self._prepare, nodes, self._params, range(len(nodes)))
        self.jobs = [self._parts[index][0] for index in descendants_first(nodes)]

    def result(self) -> list[Output]:
        outputs, eos = [], self._forest.limits.eos_token_ids
        for node, params, (job, path) in zip(self._nodes, self._params, self._parts, strict=True):
            if node.freed:
                job.sample.abort()
            elif tokens := job.sample.tokens:
                finished = not params.ignore_eos and tokens[-1] in eos
                constraint = node.state.constraint
                if constraint and constraint.cursor:
                    constraint = constraint.moved(job.sample.cursor)
                    finished = finished and not constraint.cursor
                self._replaced.append((node, node.state))
                node.state = replace(
                    node.state,
                    tokens=job.tokens,
                    path=path,
                    finished=finished,
                    constraint=constraint,
                )
            outputs.append(job.sample.output())
        self._unlock()
        return outputs

    def undo(self) -> None:
        for node, state in self._replaced:
            node.state = state
        self._unlock()

    def _unlock(self) -> None:
        for node in self._nodes:
            self._forest.unlock(node, self)

    def _prepare(
        self, node: Node, params: SamplingParams, index: int
    ) -> tuple[ExtendJob, seeds.Path]:
        if samples_drawn(params) != 1:
            raise ValueError("n and best_of must be 1 here: fork the branch for more samples")
        self._forest.lock(node, self)
        limits, state = self._forest.limits, node.state
        length = state.tokens.length
        if state.finished:
            room = 0
        elif params.max_tokens is None:
            room = limits.max_length - length
        else:
            room = min(params.max_tokens, limits.context - length)
            limits.check_length(length, room)
        [repeats] = self._numbering.take(state.path, params.seed)  # As of two roots of one prompt.
        path = seeds.follow(state.path, "repeat", repeats) if repeats else state.path
        cursor = state.cursor
        if cursor and params.structured_outputs:
            raise ValueError("the branch has a constraint, so structured_outputs must be None")
        sample = Sample(
            limits.rules(params, room, self._shapes[index]), state.tokens, path, index, cursor
        )
        if not room:
            sample.finish_reason = "stop" if state.finished else "length"
        return ExtendJob(node.sequence, state.tokens, sample), path


def _score_job(limits: Limits, node: Node, tokens: list[int], temperature: float) -> ScoreJob:
    before = node.state.tokens
    limits.check_length(before.length, len(tokens))
    return ScoreJob(before, tokens, node.sequence, temperature=temperature)
