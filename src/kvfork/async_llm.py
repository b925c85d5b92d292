"""`LLM` for coroutines."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor

from kvfork.arguments.names import advising
from kvfork.base_llm import AnyPrompt, BaseLLM, Conversation, Params, Prompts
from kvfork.branch import (
    Branch,
    Conversations,
    judged,
    nodes_of,
    reading,
    tokenized,
    tokenized_each,
)
from kvfork.client import awaiting, calls, inputs
from kvfork.client.extend import ExtendCall, forces_calls
from kvfork.client.open_reply import Replies
from kvfork.client.rewards import RewardsCall
from kvfork.client.saving.calls import Loading, SaveCall
from kvfork.client.streams import AsyncStream
from kvfork.files.replacement import Replacement
from kvfork.grading.comparison import Compare
from kvfork.grading.voting import Answer, Answering, Weight
from kvfork.outputs import Delta, Output, Result, Vote
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.text.tokenizer import Prompt


class AsyncLLM(BaseLLM):
    """All tasks' calls share steps, and cancelling a task undoes its call. See docs/async.md."""

    @advising
    async def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool = False
    ) -> list[Result]:
        """Sample continuations of each prompt, all in one batch."""
        batch = tokenized_each(self.client, prompts)
        call = await awaiting.make(
            params, partial(calls.generate, self.client.limits, batch, params)
        )
        return await awaiting.run(self.client, call, progress)

    @advising
    async def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> list[Result]:
        """`generate`, in the model's chat template, on conversations or on their branches."""
        options = inputs.chat_options(tools, chat_template_kwargs, continue_final_message)
        replies = Replies(self.client.limits, tool_choice, parallel_tool_calls)
        given = Conversations(self.client, conversations, options, replies)
        make = partial(calls.chat, self.client.limits, given.batch, params, given.prompt)
        call = await awaiting.make(params, make, given.forces_calls)
        return await awaiting.run(self.client, call, progress)

    @advising
    def stream(self, prompt: AnyPrompt, params: SamplingParams | None = None) -> AsyncStream:
        """Yield each sample's tokens as they are drawn. Dropping the iterator stops them."""
        call = partial(calls.stream, self.client.limits, tokenized(self.client, prompt), params)

        def deltas(stopped: set[int]) -> AsyncGenerator[Delta, None]:
            if inputs.has_grammars(params):
                return awaiting.constrained_deltas(self.client, partial(call, stopped))
            return awaiting.deltas(self.client, call(stopped))

        return AsyncStream(params, deltas)

    @advising
    async def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        progress: bool = False,
    ) -> list[Result]:
        """Each prompt's `beam_width` best continuations, the best first."""
        batch = tokenized_each(self.client, prompts)
        call = await awaiting.make(
            params, partial(calls.beam_search, self.client.limits, batch, params)
        )
        return await awaiting.run(self.client, call, progress)

    @advising
    async def vote(
        self,
        prompts: Prompts,
        answer: Answer = None,
        params: Params = None,
        confidence: float = 0.95,
        *,
        compare: Compare | None = None,
        weight: Weight = None,
        cut_off: bool = False,
        merge: bool = True,
        progress: bool = False,
    ) -> list[Vote]:
        """Draw up to n samples of each prompt, until one answer leads with that confidence."""
        batch = tokenized_each(self.client, prompts)
        answering = Answering.of(answer, cut_off, compare, weight)
        make = partial(calls.vote, self.client.limits, batch, answering, params, confidence, merge)
        call = await awaiting.make(params, make)
        return await awaiting.run(self.client, call, progress)

    @advising
    async def extend(
        self,
        branches: Branch | Sequence[Branch],
        params: Params = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
    ) -> list[Output]:
        """Grow each branch by one sampled continuation, all in one batch."""
        forest, nodes = self.client.forest, nodes_of(self.client, branches)
        replies = Replies(self.client.limits, tool_choice, parallel_tool_calls)
        make = partial(ExtendCall, forest, nodes, params, replies)
        call = await awaiting.make(params, make, forces_calls(nodes, replies))
        return await awaiting.run(self.client, call)

    @advising
    async def logprobs(
        self,
        branches: Prompts,
        continuations: Sequence[Prompt],
        temperature: float = 1.0,
    ) -> list[list[float]]:
        """The logprob of each token of the i-th continuation after the i-th branch."""
        with reading(self.client, branches) as nodes:
            call = calls.logprobs(self.client.limits, nodes, continuations, temperature)
            return await awaiting.run(self.client, call)

    async def score(self, branches: Prompts, continuations: Sequence[Prompt]) -> list[list[float]]:
        """For each branch, the summed raw logprob of each continuation."""
        with reading(self.client, branches) as nodes:
            return await awaiting.run(
                self.client, calls.score(self.client.limits, nodes, continuations)
            )

    async def next_logprobs(self, branches: Prompts) -> Tensor:
        """The raw logprob of every token after each branch: float32, branches x vocabulary."""
        with reading(self.client, branches) as nodes:
            return await awaiting.run(self.client, calls.next_logprobs(self.client.limits, nodes))

    async def hidden_states(self, branches: Prompts) -> Tensor:
        """Of each branch's last token, after the final norm: float32, branches x hidden size."""
        with reading(self.client, branches) as nodes:
            return await awaiting.run(self.client, calls.hidden_states(nodes))

    async def rewards(self, branches: Prompts) -> Tensor:
        """The classification head's logits at each branch's end: float32, branches x labels."""
        call = RewardsCall(self.client, judged(self.client, branches))
        return await awaiting.run(self.client, call)

    async def save(self, branches: Branch | Sequence[Branch], path: str | os.PathLike[str]) -> None:
        """Write branches to a file with their cache. What they lack of it is computed first."""
        call = SaveCall(self.client, nodes_of(self.client, branches), path)
        await awaiting.run(self.client, call)
        with await awaiting.on_thread(call.write, Replacement.close) as new:
            new.commit()  # Here, and not on the thread, which goes on after a cancellation.

    async def load(self, path: str | os.PathLike[str]) -> list[Branch]:
        """The branches that `save` wrote, in their order."""
        loading = await asyncio.to_thread(Loading, self.client, path)
        adopt = partial(loading.adopt, partial(Branch, self.client))
        return await awaiting.on_thread(adopt, list.clear)  # A branch goes with its last reference.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
