"""`LLM` for coroutines."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from kvfork.base_llm import BaseLLM, Params
from kvfork.branch import Branch, nodes_of
from kvfork.client import awaiting, calls, inputs
from kvfork.outputs import Delta, Output, Result
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.text.codec import Message, Prompt


class AsyncLLM(BaseLLM):
    """All tasks' calls share steps, and cancelling a task undoes its call. See docs/async.md."""

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = False
    ) -> list[Result]:
        """Sample continuations of each prompt, all in one batch."""
        call = await awaiting.make(
            params, partial(calls.generate, self.client.limits, prompts, params)
        )
        return await awaiting.run(self.client, call, progress)

    async def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> list[Result]:
        """`generate`, on one conversation or a list of them in the model's chat template."""
        options = inputs.chat_options(tools, chat_template_kwargs, continue_final_message)
        prompts = inputs.encode_conversations(self.client.codec, conversations, options)
        return await self.generate(prompts, params, progress=progress)

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yield each sample's tokens as they are drawn. Dropping the iterator stops them."""
        call = partial(calls.stream, self.client.limits, prompt, params)
        if inputs.has_shapes(params):
            return awaiting.shaped_deltas(self.client, call)
        return awaiting.deltas(self.client, call())

    async def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        progress: bool = False,
    ) -> list[Result]:
        """Each prompt's `beam_width` best continuations, the best first."""
        call = await awaiting.make(
            params, partial(calls.beam_search, self.client.limits, prompts, params)
        )
        return await awaiting.run(self.client, call, progress)

    async def extend(
        self, branches: Branch | Sequence[Branch], params: Params = None
    ) -> list[Output]:
        """Grow each branch by one sampled continuation, all in one batch."""
        forest, nodes = self.client.forest, nodes_of(self.client, branches)
        call = await awaiting.make(params, partial(calls.ExtendCall, forest, nodes, params))
        return await awaiting.run(self.client, call)

    async def logprobs(
        self,
        branches: Branch | Sequence[Branch],
        continuations: Sequence[Prompt],
        temperature: float = 1.0,
    ) -> list[list[float]]:
        """The logprob of each token of the i-th continuation after the i-th branch."""
        nodes = nodes_of(self.client, branches)
        call = calls.logprobs(self.client.limits, nodes, continuations, temperature)
        return await awaiting.run(self.client, call)

    async def score(
        self, branches: Branch | Sequence[Branch], continuations: Sequence[Prompt]
    ) -> list[list[float]]:
        """For each branch, the summed raw logprob of each continuation."""
        call = calls.score(self.client.limits, nodes_of(self.client, branches), continuations)
        return await awaiting.run(self.client, call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
