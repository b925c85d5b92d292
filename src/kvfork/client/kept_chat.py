"""A conversation that keeps its tokens and its cache, so that later turns fork from its end."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvfork.client.client import Client
from kvfork.client.jobs import Jobs, KeptJob, SampleJob
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.params import SamplingParams
from kvfork.text.chat import Chat
from kvfork.text.tokens import Tokens, salt_of
from kvfork.text.tools import Json, ToolUse


class KeptChat:
    """It gets a `prompt`, runs a `job`, and may `end`. Once it has a job, it must be freed."""

    messages: list[Json]
    tokens: Tokens

    def __init__(self, client: Client, before: "KeptChat | None") -> None:
        self._client = client
        self._before = before
        self._chat = Chat()
        self._job: KeptJob | None = None
        self._sequence: TokenSequence | None = None

    def prompt(
        self, messages: list[Json], options: Mapping[str, Any], use: ToolUse, params: SamplingParams
    ) -> TokenPrompt:
        """Of all the messages. Those of the chat before keep the very tokens that it had."""
        before, tokenizer, tokens, parent = self._before, self._client.tokenizer, None, None
        self.messages, self._before = messages, None
        if before and before._leads_to(messages, options):
            # Some templates take a late instruction only by rewriting what came before it.
            with suppress(ValueError):
                chat, new = replace(before._chat, options=options), messages[len(before.messages) :]
                keep, added, self._chat = chat.add(tokenizer, before.tokens, new)
                tokens, parent = before.tokens.cut(keep).plus(added), before._sequence
        if not tokens:
            ids, self._chat = Chat.begin(tokenizer, messages, options)
            tokens = Tokens(ids)
        if (tokens.salt, tokens.lora) != (scope := (salt_of(params.cache_salt), params.lora)):
            tokens, parent = Tokens(tokens.ids(), None, None, *scope), None
        return TokenPrompt(tokens, parent, chat=self._chat.prompt(tokenizer, tokens, use))

    def job(self, jobs: Jobs, prompt: TokenPrompt, params: SamplingParams) -> SampleJob:
        self._job = jobs.kept(prompt, params)
        self._sequence = self._job.sequence
        return self._job

    def end(self, reply: Json) -> None:
        """Its job is done, and this is the message that it drew."""
        assert self._job
        self.messages, self.tokens, self._job = [*self.messages, reply], self._job.tokens, None

    def free(self) -> None:
        """Give its cache back. A turn that goes on from it all the same computes that again."""
        if sequence := self._sequence:
            self._client.post(lambda engine: engine.free(sequence))

    def _leads_to(self, messages: list[Json], options: Mapping[str, Any]) -> bool:
        if messages[: len(self.messages)] != self.messages:
            return False
        if options == self._chat.options:
            return True
        # Other options may change nothing but how the next reply opens.
        closed, render = {"add_generation_prompt": False}, self._client.tokenizer.render
        old, new = ({**one, **closed} for one in (self._chat.options, options))
        return render(self.messages[:-1], old) == render(self.messages[:-1], new)
