"""From a request's body to the engine's jobs, or to the reason why not."""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

from kvfork.client.jobs import Jobs, ScoreJob
from kvfork.client.kept_chat import KeptChat
from kvfork.client.response_format import grammar_of
from kvfork.engine.limits import Limits
from kvfork.engine.prompt import TokenPrompt
from kvfork.frontends.openai.call import ApiCall, Part
from kvfork.frontends.openai.chat_request import ChatRequest
from kvfork.frontends.openai.errors import ApiError, blaming, check_limit, hung_up
from kvfork.frontends.openai.protocol import Body, ChatBody, CompletionBody
from kvfork.frontends.openai.settings import LOGPROBS_MODES, ServerSettings
from kvfork.frontends.openai.spelling import Spelling
from kvfork.params import MAX_TOP_LOGPROBS, SamplingParams
from kvfork.text.reader import chat_prompt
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
    "routed_experts_prompt_start", "return_entropy", "min_confidence", "confidence_window",
}  # fmt: skip


@dataclass(frozen=True)
class Intake:
    limits: Limits
    spelling: Spelling
    settings: ServerSettings
    model: str
    jobs: Jobs | None = None  # A batch job's own, which numbers its samples and may vote.
    has_lora: Callable[[str], bool] = lambda _: False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For what a body does not say.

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
                raise hung_up()
            with self._blaming(field if len(prompts) == 1 else f"prompt[{index}]"):
                tokens = limits.tokenizer.encode(prompt, start=True)
                limits.check_length(len(tokens), body.max_tokens or 0)
            echo = samples = None
            if body.echo:
                echo = prompt if isinstance(prompt, str) else self.spelling.join(tokens)
            echoed = body.logprobs if body.echo else None
            scores = _scores(jobs, tokens, params, body.prompt_logprobs, echoed)
            if body.max_tokens != 0:
                with self._blaming(None, _constraining(body, params)):
                    samples = jobs.sample(tokens, params)
            parts.append(Part(index, tokens, echo, scores, samples))
        if not generate:
            _check_repeats(body, sum(len(part.tokens) for part in parts))
        as_ids = self._as_ids(body)
        return ApiCall(parts, params, body.logprobs, body.stream, tokens_as_ids=as_ids, masks=masks)

    def chat(self, request: ChatRequest, sender: str = "", kept: KeptChat | None = None) -> ApiCall:
        """With `kept`, the sample's cache stays, and the prompt may go on from an earlier one's."""
        try:
            return self._chat(request, sender, kept)
        except ApiError as error:
            raise error.renamed(request.names) from None

    def count(self, request: ChatRequest, kept: KeptChat | None = None) -> int:
        """The tokens of its prompt, which may be more than the context holds."""
        self.check_model(request.body.model)
        try:
            return self._prompt(request, SamplingParams(), kept).tokens.length
        except ApiError as error:
            raise error.renamed(request.names) from None

    def scope(
        self, sender: str, user: object, safety_identifier: object, cache_salt: str | None
    ) -> str | None:
        """Requests share cache only within one, or a hit would tell what another had sent."""
        if self.settings.shared_cache:
            return cache_salt
        users = (json.dumps(one) for one in (user, safety_identifier) if one is not None)
        scope = json.dumps([sender, list(dict.fromkeys(users)), cache_salt])
        return sha256(scope.encode()).hexdigest()

    def _chat(self, request: ChatRequest, sender: str, kept: KeptChat | None) -> ApiCall:
        body, top, limits = request.body, request.top_logprobs, self.limits
        max_tokens = request.max_tokens or self.defaults.get("max_tokens")
        params = self._params(body, sender, 1, max_tokens, self._listed("top_logprobs", top))
        prompt, jobs = self._prompt(request, params, kept), self._jobs(body)
        chat, tokens = prompt.chat, list(prompt.tokens)
        assert chat
        if max_tokens and (request.fits_context or not request.max_tokens):
            room = max(limits.max_length - len(tokens), params.min_tokens, 1)
            params = replace(params, max_tokens=min(max_tokens, room))
        with self._blaming("messages"):
            limits.check_length(len(tokens), params.max_tokens or 1)
        # A client that asks for nothing that needs it goes on finding `<think>` in the content.
        always = self.settings.parse_reasoning or chat.form.reasoning != THINK
        parsed = always or request.parsed or params.structured_outputs
        # Agents take a call whose id they have seen for one that they have run.
        nonce = secrets.token_hex() if params.seed is None else ""
        prompt = prompt._replace(chat=replace(chat, stops_anywhere=not parsed, nonce=nonce))
        with self._blaming(None, _constraining(body, params, "tools" in request.options)):
            samples = kept.job(jobs, prompt, params) if kept else jobs.sample(prompt, params)
        scores = _scores(jobs, tokens, params, body.prompt_logprobs)
        part = Part(0, tokens, None, scores, samples, samples.chat if parsed else None)
        return ApiCall([part], params, top, body.stream, tokens_as_ids=self._as_ids(body))

    def _prompt(
        self, request: ChatRequest, params: SamplingParams, kept: KeptChat | None
    ) -> TokenPrompt:
        messages, options = request.messages, request.options
        with self._blaming(None):
            use = tool_use(options.get("tools"), request.tool_choice, request.parallel_tool_calls)
        with blaming("messages", self.limits.max_length, ["tools"]):
            if kept:
                return kept.prompt(messages, options, use, params)
            return TokenPrompt.of(chat_prompt(self.limits.tokenizer, messages, options, use))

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
        with self._blaming("model"):
            self.limits.need_logits()
        if unset := self.defaults.keys() - body.model_fields_set:
            body = body.model_copy(update={name: self.defaults[name] for name in unset})
        settings, best_of = self.settings, body.best_of or body.n
        check_limit("n", "n", body.n, settings.max_n)
        check_limit("best_of", "best_of", best_of, settings.max_n)
        check_limit("prompt", "the number of prompts", prompts, settings.max_prompts)
        samples = prompts * best_of
        check_limit("n", "the number of samples of all prompts", samples, settings.max_samples)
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
                cache_salt=self.scope(sender, body.user, body.safety_identifier, body.cache_salt),
                logprobs_mode=body.logprobs_mode or LOGPROBS_MODES[settings.logprobs_mode],
                lora=None if body.model == self.model else body.model,
                return_routed_experts=(
                    settings.enable_return_routed_experts if routes is None else routes
                ),
            )

    def _blaming(self, param: str | None, other: str | None = None) -> AbstractContextManager[None]:
        """With no `param`, the one that the refusal begins with, or else the `other`."""
        named = () if param else ChatBody.model_fields
        return blaming(param or other, self.limits.max_length, named)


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
    if body.logprobs_mode not in (None, "sampling"):
        raise ApiError(400, 'a sampling mask needs logprobs_mode "sampling"', "logprobs_mode")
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


def _constraining(body: Body, params: SamplingParams, tools: bool = False) -> str | None:
    """The field that a grammar comes from."""
    if params.structured_outputs:
        return "structured_outputs" if body.structured_outputs else "response_format"
    return "tools" if tools else None
