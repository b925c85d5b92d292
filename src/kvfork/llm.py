"""The sampling engine's public face."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvfork.base_llm import BaseLLM, Params
from kvfork.branch import Branch, nodes_of
from kvfork.client import blocking, calls, inputs
from kvfork.outputs import Delta, Output, Result
from kvfork.params import BeamSearchParams, SamplingParams
from kvfork.text.codec import Message, Prompt


class LLM(BaseLLM):
    """A model and its pool of blocks. See docs/api.md."""

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = True
    ) -> list[Result]:
        """Sample continuations of each prompt, all in one batch."""
        call = calls.generate(self.client.limits, prompts, params)
        return blocking.run(self.client, call, progress)

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Result]:
        """`generate`, on one conversation or a list of them in the model's chat template."""
        options = inputs.chat_options(tools, chat_template_kwargs, continue_final_message)
        prompts = inputs.encode_conversations(self.client.codec, conversations, options)
        return self.generate(prompts, params, progress=progress)

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Iterator[Delta]:
        """Yield each sample's tokens as they are drawn. Dropping the iterator stops them."""
        return blocking.deltas(self.client, calls.stream(self.client.limits, prompt, params))

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Result]:
        """Each prompt's `beam_width` best continuations, the best first."""
        call = calls.beam_search(self.client.limits, prompts, params)
        return blocking.run(self.client, call, progress)

    def extend(self, branches: Branch | Sequence[Branch], params: Params = None) -> list[Output]:
        """Grow each branch by one sampled continuation, all in one batch."""
        call = calls.ExtendCall(self.client.forest, nodes_of(self.client, branches), params)
        return blocking.run(self.client, call)

    def logprobs(
        self,
        branches: Branch | Sequence[Branch],
        continuations: Sequence[Prompt],
        temperature: float = 1.0,
    ) -> list[list[float]]:
        """The logprob of each token of the i-th continuation after the i-th branch."""
        nodes = nodes_of(self.client, branches)
        call = calls.logprobs(self.client.limits, nodes, continuations, temperature)
        return blocking.run(self.client, call)

    def score(
        self, branches: Branch | Sequence[Branch], continuations: Sequence[Prompt]
    ) -> list[list[float]]:
        """For each branch, the summed raw logprob of each continuation."""
        call = calls.score(self.client.limits, nodes_of(self.client, branches), continuations)
        return blocking.run(self.client, call)
