"""The sampling engine's public face."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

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
from kvfork.client import blocking, calls, inputs
from kvfork.client.extend import ExtendCall
from kvfork.client.open_reply import Replies
from kvfork.client.rewards import RewardsCall
from kvfork.client.saving.calls import Loading, SaveCall
from kvfork.client.streams import Stream
from kvfork.grading.comparison import Compare
from kvfork.grading.voting import Answer, Answering, Weight
from kvfork.outputs import Output, Result, Vote
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.text.tokenizer import Prompt


class LLM(BaseLLM):
    """A model and its pool of blocks. See docs/api.md."""

    @advising
    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool = True
    ) -> list[Result]:
        """Sample continuations of each prompt, all in one batch."""
        call = calls.generate(self.client.limits, tokenized_each(self.client, prompts), params)
        return blocking.run(self.client, call, progress)

    @advising
    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Result]:
        """`generate`, in the model's chat template, on conversations or on their branches."""
        options = inputs.chat_options(tools, chat_template_kwargs, continue_final_message)
        replies = Replies(self.client.limits, tool_choice, parallel_tool_calls)
        given = Conversations(self.client, conversations, options, replies)
        call = calls.chat(self.client.limits, given.batch, params, given.prompt)
        return blocking.run(self.client, call, progress)

    @advising
    def stream(self, prompt: AnyPrompt, params: SamplingParams | None = None) -> Stream:
        """Yield each sample's tokens as they are drawn. Dropping the iterator stops them."""
        call = partial(calls.stream, self.client.limits, tokenized(self.client, prompt), params)
        return Stream(params, lambda stopped: blocking.deltas(self.client, call(stopped)))

    @advising
    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Result]:
        """Each prompt's `beam_width` best continuations, the best first."""
        call = calls.beam_search(self.client.limits, tokenized_each(self.client, prompts), params)
        return blocking.run(self.client, call, progress)

    @advising
    def vote(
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
        progress: bool = True,
    ) -> list[Vote]:
        """Draw up to n samples of each prompt, until one answer leads with that confidence."""
        batch = tokenized_each(self.client, prompts)
        answering = Answering.of(answer, cut_off, compare, weight)
        call = calls.vote(self.client.limits, batch, answering, params, confidence, merge)
        return blocking.run(self.client, call, progress)

    @advising
    def extend(
        self,
        branches: Branch | Sequence[Branch],
        params: Params = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
    ) -> list[Output]:
        """Grow each branch by one sampled continuation, all in one batch."""
        replies = Replies(self.client.limits, tool_choice, parallel_tool_calls)
        call = ExtendCall(self.client.forest, nodes_of(self.client, branches), params, replies)
        return blocking.run(self.client, call)

    @advising
    def logprobs(
        self,
        branches: Prompts,
        continuations: Sequence[Prompt],
        temperature: float = 1.0,
    ) -> list[list[float]]:
        """The logprob of each token of the i-th continuation after the i-th branch."""
        with reading(self.client, branches) as nodes:
            call = calls.logprobs(self.client.limits, nodes, continuations, temperature)
            return blocking.run(self.client, call)

    def score(self, branches: Prompts, continuations: Sequence[Prompt]) -> list[list[float]]:
        """For each branch, the summed raw logprob of each continuation."""
        with reading(self.client, branches) as nodes:
            return blocking.run(self.client, calls.score(self.client.limits, nodes, continuations))

    def next_logprobs(self, branches: Prompts) -> Tensor:
        """The raw logprob of every token after each branch: float32, branches x vocabulary."""
        with reading(self.client, branches) as nodes:
            return blocking.run(self.client, calls.next_logprobs(self.client.limits, nodes))

    def hidden_states(self, branches: Prompts) -> Tensor:
        """Of each branch's last token, after the final norm: float32, branches x hidden size."""
        with reading(self.client, branches) as nodes:
            return blocking.run(self.client, calls.hidden_states(nodes))

    def rewards(self, branches: Prompts) -> Tensor:
        """The classification head's logits at each branch's end: float32, branches x labels."""
        return blocking.run(self.client, RewardsCall(self.client, judged(self.client, branches)))

    def save(self, branches: Branch | Sequence[Branch], path: str | os.PathLike[str]) -> None:
        """Write branches to a file with their cache. What they lack of it is computed first."""
        call = SaveCall(self.client, nodes_of(self.client, branches), path)
        blocking.run(self.client, call)
        with call.write() as new:
            new.commit()

    def load(self, path: str | os.PathLike[str]) -> list[Branch]:
        """The branches that `save` wrote, in their order."""
        return Loading(self.client, path).adopt(partial(Branch, self.client))
