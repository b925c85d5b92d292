"""From a request's body to the engine's jobs, or to the reason why not."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from kvfork.client.jobs import Jobs, ScoreJob
from kvfork.client.response_format import grammar_of
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.errors import ApiError, blaming
from kvfork.frontends.openai.protocol import Body, ChatBody, CompletionBody
from kvfork.frontends.openai.settings import LOGPROBS_MODES, ServerSettings
from kvfork.frontends.openai.spelling import Spelling
from kvfork.params import MAX_TOP_LOGPROBS, SamplingParams
from kvfork.text.reader import ChatPrompt, chat_prompt
from kvfork.text.replies.format import THINK
from kvfork.text.tools import tool_use

# Each choice repeats the echo at no cost to the engine, so a small request could fill the memory.
MAX_ECHO_REPEATS = 1 << 22
# A sampling mask is read from the top logprobs, which must hold the tokens that tie at top-k too.
MASK_TIES = 64

_AS_GIVEN = {
    "n", "temperature", "seed", "stop", "presence_penalty", "frequency_penalty", "min_p",
    "ignore_eos", "min_tokens", "repetition_penalty", "stop_token_ids",
    "include_stop_str_in_output", "skip_special_tokens", "allowed_token_ids",
    "routed_experts_prompt_start",
}  # fmt: skip


@dataclass(frozen=True)
class Intake:
    limits: Limits
    spelling: Spelling
    settings: ServerSettings
    model: str
    jobs: Jobs | None = None  # A batch job's own, which numbers its samples and may vote.
    has_lora: Callable[[str], bool] = lambda _: False

    def check_model(self, model: str | None) -> None:
        if model not in (None, self.model) and not self.has_lora(model or ""):
            message = f"this server has the model {self.model!r}, not {model!r}, nor such a LoRA"
            raise ApiError(404, message, "model", "model_not_found")

    def completion(
        self,
        body: CompletionBody,
        sender: str = "",
        gone: Callable[[], bool] = bool,
        *,
        generate: bool = False,
    ) -> ApiCall:
        """It stops once the client is `gone`. With `generate`, it stands for a `GenerateBody`."""
        prompts: Any = body.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        listed = self._listed("logprobs", body.logprobs)
        if masks := generate and self.settings.return_sampling_mask:
            listed = max(listed, _mask_size(body))
        params = self._params(body, sender, len(prompts), body.max_tokens, listed)
        field = "token_ids" if generate else "prompt"
        limits, parts, jobs = self.limits, [], self._jobs(body)
        for index, prompt in enumerate(prompts):
            if gone():
                raise ApiError(499, "the client hung up")
            with self._blaming(field if len(prompts) == 1 else f"prompt[{index}]"):
                tokens = limits.tokenizer.encode(prompt, start=True)
                limits.check_length(len(tokens), body.max_tokens or 0)
            echo = samples = None
            if body.echo:
                echo = prompt if isinstance(prompt, str) else self.spelling.join(tokens)
            echoed = body.logprobs if body.echo else None
            scores = _scores(jobs, tokens, params, body.prompt_logprobs, echoed)
            if body.max_tokens != 0:
                with self._blaming(None, _constraining(body)):
                    samples = jobs.sample(tokens, params)
            parts.append(Part(index, tokens, echo, scores, samples))
        if not generate:
            _check_repeats(body, sum(len(part.tokens) for part in parts))
        as_ids = self._as_ids(body)
        return ApiCall(parts, params, body.logprobs, body.stream, tokens_as_ids=as_ids, masks=masks)

    def chat(self, body: ChatBody, sender: str = "") -> ApiCall:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        listed = self._listed("top_logprobs", body.top_logprobs)
        params, jobs = self._params(body, sender, 1, max_tokens, listed), self._jobs(body)
        with self._blaming(None):
            use = tool_use(body.tools, body.tool_choice, body.parallel_tool_calls is not False)
        with self._blaming("messages"):
            messages = [message.plain() for message in body.messages]
            prompt = chat_prompt(self.limits.tokenizer, messages, body.options(), use)
            tokens = list(prompt.tokens)
            self.limits.check_length(len(tokens), max_tokens or 1)
        with self._blaming(None, _constraining(body)):
            is_read = self._is_read(body, prompt, params)
            samples = jobs.sample(replace(prompt, stops_anywhere=not is_read), params)
        part = Part(
            0,
            tokens,
            None,
            _scores(jobs, tokens, params, body.prompt_logprobs),
            samples,
            samples.chat if is_read else None,
        )
        top = body.top_logprobs if body.logprobs else None
        return ApiCall([part], params, top, body.stream, tokens_as_ids=self._as_ids(body))

    def _listed(self, param: str, count: int | None) -> int:
        if (count or 0) > (limit := self.settings.max_logprobs):
            message = f"{param} is {count}, and the limit (--max-logprobs) is {limit}"
            raise ApiError(400, message, param)
        return count or 0

    def _as_ids(self, body: Body) -> bool:
        asked = body.return_tokens_as_token_ids
        return self.settings.return_tokens_as_token_ids if asked is None else asked

    def _jobs(self, body: Body) -> Jobs:
        return self.jobs or Jobs(self.limits, stream=body.stream)

    def _params(
        self, body: Body, sender: str, prompts: int, max_tokens: int | None, top_logprobs: int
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
        self._listed("prompt_logprobs", body.prompt_logprobs)
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        routes = body.return_routed_experts
        with self._blaming(None):
            return SamplingParams(
                **body.model_dump(include=_AS_GIVEN),
                best_of=None if best_of == body.n else best_of,
                max_tokens=max_tokens or None,
                top_k=max(0, body.top_k) if body.top_p else 1,  # top_p=0 leaves the best token.
                top_p=body.top_p or 1,
                logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
                top_logprobs=top_logprobs,
                structured_outputs=grammar_of(body.response_format, body.structured_outputs),
                prediction=body.prediction.text() if body.prediction else None,
                cache_salt=self._scope(body, sender),
                logprobs_mode=LOGPROBS_MODES[settings.logprobs_mode],
                lora=None if body.model == self.model else body.model,
                return_routed_experts=(
                    settings.enable_return_routed_experts if routes is None else routes
                ),
            )

    def _scope(self, body: Body, sender: str) -> str | None:
        """Requests share cache only within one, or a hit would tell what another had sent."""
        if self.settings.shared_cache:
            return body.cache_salt
        users = (json.dumps(one) for one in (body.user, body.safety_identifier) if one is not None)
        scope = json.dumps([sender, list(dict.fromkeys(users)), body.cache_salt])
        return sha256(scope.encode()).hexdigest()

    def _blaming(self, param: str | None, other: str | None = None) -> AbstractContextManager[None]:
        """With no `param`, the one that the refusal begins with, or else the `other`."""
        named = () if param else ChatBody.model_fields
        return blaming(param or other, self.limits.max_length, named)

    def _is_read(self, body: ChatBody, prompt: ChatPrompt, params: SamplingParams) -> bool:
        """A client that asks for nothing that needs it goes on finding `<think>` in the content."""
        asks = body.tools, params.structured_outputs, body.reasoning_effort
        always = self.settings.parse_reasoning or prompt.form.reasoning != THINK
        return always or any(asks) or body.include_reasoning is not None


def _scores(
    jobs: Jobs,
    tokens: list[int],
    params: SamplingParams,
    ranked: int | None,
    echoed: int | None = None,
) -> ScoreJob | None:
    """Of a prompt, with the top logprobs that `prompt_logprobs` and an echo want."""
    if not (counts := [count for count in (ranked, echoed) if count is not None]):
        return None
    first = TokenPrompt.of(tokens[:1]).scoped(params.cache_salt, params.lora)
    return jobs.score(first, [tokens[1:]], top_logprobs=max(counts), ranked=ranked is not None)


def _mask_size(body: Body) -> int:
    if not body.temperature:
        raise ApiError(400, "a sampling mask needs a temperature above 0", "temperature")
    most = MAX_TOP_LOGPROBS - MASK_TIES
    if not 0 < body.top_k <= most:
        raise ApiError(400, f"a sampling mask needs a top_k from 1 to {most}", "top_k")
    return body.top_k + MASK_TIES


def _check_repeats(body: CompletionBody, tokens: int) -> None:
    each = {
        "echo": (1 + (body.logprobs or 0)) * body.echo,
        "prompt_logprobs": 0 if body.prompt_logprobs is None else 1 + body.prompt_logprobs,
        "return_token_ids": body.return_token_ids,
    }
    if (size := (body.n - 1) * sum(each.values()) * tokens) > MAX_ECHO_REPEATS:
        param = max(each, key=each.__getitem__)
        message = f"{param} would repeat {size} tokens and logprobs"
        raise ApiError(400, f"{message}; the limit is {MAX_ECHO_REPEATS}", param)


def _constraining(body: Body) -> str | None:
    """The field that a grammar comes from."""
    names = "response_format", "structured_outputs", "tools"
    return next((name for name in names if getattr(body, name, None)), None)
