"""From a request's body to the engine's jobs, or to the reason why not."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.jobs.score import ScoreJob
from kvfork.engine.limits import Limits
from kvfork.engine.origin import Origin
from kvfork.params import SamplingParams
from kvfork.sampling.seeds import Numbering
from kvfork.server.call import ApiCall, Part
from kvfork.server.errors import ApiError
from kvfork.server.protocol import Body, ChatBody, CompletionBody, Message
from kvfork.server.settings import ServerSettings
from kvfork.server.spelling import Spelling
from kvfork.text.codec import TooLongError

# Each choice repeats the echo at no cost to the engine, so a small request could fill the memory.
MAX_ECHO_REPEATS = 1 << 22

_AS_GIVEN = {
    "n", "temperature", "seed", "stop", "presence_penalty", "frequency_penalty", "min_p",
    "ignore_eos", "min_tokens", "repetition_penalty", "stop_token_ids",
    "include_stop_str_in_output",
}  # fmt: skip


@dataclass(frozen=True)
class Intake:
    limits: Limits
    spelling: Spelling
    settings: ServerSettings
    model: str

    def check_model(self, model: str | None) -> None:
        if model not in (None, self.model):
            message = f"this server has the model {self.model!r}, not {model!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def completion(self, body: CompletionBody) -> ApiCall:
        prompts: Any = body.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        params = self._params(body, len(prompts), body.max_tokens, body.logprobs or 0)
        limits, parts, numbering = self.limits, [], Numbering()
        for index, prompt in enumerate(prompts):
            with _blaming("prompt" if len(prompts) == 1 else f"prompt[{index}]"):
                tokens = limits.codec.encode(prompt, start=True)
                limits.check_length(len(tokens), body.max_tokens or 0)
            echo = scores = samples = None
            if body.echo:
                echo = prompt if isinstance(prompt, str) else self.spelling.join(tokens)
                if body.logprobs is not None:
                    scores = ScoreJob(
                        Origin.of(tokens[:1]), [tokens[1:]], top_logprobs=body.logprobs
                    )
            if body.max_tokens:
                with _blaming(None):
                    samples = SampleJob(limits, tokens, params, numbering, stream=body.stream)
            parts.append(Part(index, tokens, echo, scores, samples))
        repeats = (body.n - 1) * (1 + (body.logprobs or 0)) * body.echo
        if (size := repeats * sum(len(part.tokens) for part in parts)) > MAX_ECHO_REPEATS:
            message = (
                f"echo would repeat {size} tokens and logprobs; the limit is {MAX_ECHO_REPEATS}"
            )
            raise ApiError(400, message, "echo")
        return ApiCall(parts, body.n, body.logprobs, body.stream)

    def chat(self, body: ChatBody) -> ApiCall:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = self._params(body, 1, max_tokens, body.top_logprobs)
        with _blaming("messages"):
            tokens = self.limits.codec.encode_chat(list(map(_plain, body.messages)), _options(body))
            self.limits.check_length(len(tokens), max_tokens or 1)
        with _blaming(None):
            samples = SampleJob(self.limits, tokens, params, Numbering(), stream=body.stream)
        top_logprobs = body.top_logprobs if body.logprobs else None
        return ApiCall([Part(0, tokens, None, None, samples)], body.n, top_logprobs, body.stream)

    def _params(
        self, body: Body, prompts: int, max_tokens: int | None, top_logprobs: int
    ) -> SamplingParams:
        self.check_model(body.model)
        settings, best_of = self.settings, body.best_of or body.n
        for param, what, size, limit in (
            ("n", "n", body.n, settings.max_n),
            ("best_of", "best_of", best_of, settings.max_n),
            ("prompt", "the number of prompts", prompts, settings.max_prompts),
            ("n", "the number of samples of all prompts", prompts * best_of, settings.max_samples),
        ):
            if size > limit:
                raise ApiError(400, f"{what} is {size}, and this server's limit is {limit}", param)
        if body.stream and best_of > body.n:
            raise ApiError(400, "best_of above n cannot be streamed", "best_of")
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        with _blaming(None):
            return SamplingParams(
                **body.model_dump(include=_AS_GIVEN),
                best_of=None if best_of == body.n else best_of,
                max_tokens=max_tokens or None,
                top_k=max(0, body.top_k) if body.top_p else 1,  # top_p=0 leaves the best token.
                top_p=body.top_p or 1,
                logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
                top_logprobs=top_logprobs,
            )


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    """Turn the library's refusals into a 400. Those of parameters begin with the name."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if param:
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(400, f"{param}: {error}", param, code) from None
        name = str(error).partition(" ")[0].rstrip(":")
        raise ApiError(400, str(error), name if name in Body.model_fields else None) from None


def _plain(message: Message) -> dict[str, str]:
    content = message.content
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        **({} if message.name is None else {"name": message.name}),
    }


def _options(body: ChatBody) -> dict[str, Any]:
    # A client may set a template's variables, but not bring a template, or tools.
    reserved = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    for name in body.chat_template_kwargs.keys() & reserved:
        param = f"chat_template_kwargs.{name}"
        raise ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    return {**body.chat_template_kwargs, "continue_final_message": body.continue_final_message}
