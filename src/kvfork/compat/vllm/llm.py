"""vLLM's `LLM`."""

import inspect
import os
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

import kvfork
from kvfork.client import blocking
from kvfork.client.inputs import conversations, each, one_each
from kvfork.client.rewards import RewardsCall, Unplanted, activated
from kvfork.compat.vllm.arguments import (
    CALL_TUNING,
    ENGINE_TUNING,
    asks_to_classify,
    pass_over,
    pool_within,
    warn_of_splitting,
)
from kvfork.compat.vllm.bad_words import BadWords
from kvfork.compat.vllm.logprobs import LEAST_LISTED, Ranker
from kvfork.compat.vllm.lora import Loras, name_of
from kvfork.compat.vllm.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    RequestOutput,
)
from kvfork.compat.vllm.params import (
    BeamSearchParams,
    SamplingParams,
    grammar_of,
    listed,
    own_params,
)
from kvfork.compat.vllm.pooling import (
    ClassificationOutput,
    ClassificationRequestOutput,
    PoolingParams,
    WholeTokenizing,
)
from kvfork.compat.vllm.prompts import Prompt, Tokenizing
from kvfork.loading.generation_config import sampling_defaults
from kvfork.text.tokens import salt_of

Params = SamplingParams | Sequence[SamplingParams] | None

_OWN = inspect.signature(kvfork.LLM).parameters.keys()
_DTYPES = {"half": "float16", "float": "float32"}
_MODES = {"raw_logprobs": "raw", "processed_logprobs": "sampling"}


class LLM:
    """It takes the arguments of `kvfork.LLM` too, which is its `engine`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | None = None,
        *,
        dtype: Any = "auto",
        quantization: str | None = None,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        seed: int | None = 0,
        max_model_len: int | None = None,
        kv_cache_dtype: str = "auto",
        kv_cache_memory_bytes: int | None = None,
        logprobs_mode: str = "raw_logprobs",
        generation_config: str = "auto",
        override_generation_config: Mapping[str, Any] | None = None,
        enable_prefix_caching: bool | None = None,
        structured_outputs_config: Any = None,
        enable_return_routed_experts: bool = False,
        **others: Any,
    ) -> None:
        own = {name: others.pop(name) for name in others.keys() & _OWN if others[name] is not None}
        others = {name: value for name, value in others.items() if name not in _OWN}
        warn_of_splitting(others)
        classifying = asks_to_classify(others)
        pass_over("LLM", others, ENGINE_TUNING, [*_OWN, *inspect.signature(LLM).parameters])
        if logprobs_mode not in _MODES:
            raise ValueError(f"logprobs_mode must be {' or '.join(_MODES)}, not {logprobs_mode!r}")
        if kv_cache_dtype not in ("auto", "int8"):
            raise ValueError(f"kv_cache_dtype must be auto or int8, not {kv_cache_dtype!r}")
        constraining = structured_outputs_config or {}
        constraining = dict(
            constraining if isinstance(constraining, Mapping) else vars(constraining)
        )
        self._compact = bool(constraining.pop("disable_any_whitespace", False))
        pass_over("structured_outputs_config", constraining, ["backend"])
        self._hub: dict[str, Any] = {
            "token": own.get("hf_token"),
            "cache_dir": own.get("download_dir"),
        }
        words: Any = tokenizer
        if tokenizer_revision not in (None, revision):
            words = AutoTokenizer.from_pretrained(
                tokenizer or model, revision=tokenizer_revision, **self._hub
            )
        usual: dict[str, Any] = {
            "merge": True,
            "prefix_cache": enable_prefix_caching is not False,
            "kv_dtype": kv_cache_dtype,
            "kv_memory": kv_cache_memory_bytes or pool_within(others, own),
        }
        self.engine = kvfork.LLM(
            model,
            words,
            dtype=_DTYPES.get(dtype, dtype),
            quantization=quantization,
            revision=revision,
            max_model_len=None if max_model_len == -1 else max_model_len,
            **usual | own,
        )
        if classifying and not self.engine.client.limits.classifier:
            self.engine.close()
            raise ValueError(f"LLM({classifying[0]}) needs a model with a classification head")
        self._loras, self._routed = Loras(self.engine), bool(enable_return_routed_experts)
        self._mode: Any = _MODES[logprobs_mode]
        self._seeds, self._ids = random.Random(seed), count()
        auto = generation_config == "auto"
        self._config_source = (model, revision) if auto else (generation_config, None)
        self._overrides = dict(override_generation_config or {})

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.engine.tokenizer is None:
            raise ValueError("the model has no tokenizer: pass one")
        return self.engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, for a call that is given none."""
        (source, revision), config = self._config_source, {}
        if (
            isinstance(source, str | os.PathLike)
            and source != "vllm"
            and not Path(source).is_file()
        ):
            with suppress(OSError, ValueError):  # It has none.
                config = GenerationConfig.from_pretrained(
                    source, revision=revision or "main", **self._hub
                ).to_diff_dict()
        found = sampling_defaults(config | self._overrides)
        return SamplingParams.from_optional(**{"max_tokens": 16} | found)

    def generate(
        self,
        prompts: Any = None,
        sampling_params: Params = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        prompt_token_ids: Any = None,  # Of earlier releases.
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        pass_over("generate", others, CALL_TUNING, ["sampling_params", "use_tqdm"])
        given = prompts if prompt_token_ids is None else prompt_token_ids
        ready = self._tokenizing(tokenization_kwargs).prompts(given)
        return self._generate(self._adapted(ready, lora_request), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        pass_over("chat", others, CALL_TUNING, inspect.signature(self.chat).parameters)
        tokenizer = self.engine.client.tokenizer
        options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        tokenizing = self._tokenizing(tokenization_kwargs, add_special_tokens=False)

        def rendered(conversation: Any) -> Prompt:
            return tokenizing.prompt(tokenizer.render(conversation, options))

        prompts = each("conversation", rendered, conversations(messages))
        return self._generate(self._adapted(prompts, lora_request), sampling_params, use_tqdm)

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        lora_request: Any = None,
        *,
        use_tqdm: Any = False,
        **others: Any,
    ) -> list[BeamSearchOutput]:
        pass_over("beam_search", others, CALL_TUNING, ["use_tqdm"])
        own = kvfork.BeamSearchParams(
            beam_width=params.beam_width,
            max_tokens=params.max_tokens,
            length_penalty=params.length_penalty,
            ignore_eos=params.ignore_eos,
            structured_outputs=self._grammar(params.structured_outputs),
        )
        ready = self._adapted(self._tokenizing(None).prompts(prompts), lora_request)
        scoped = [
            replace(own, cache_salt=p.cache_salt, lora=name_of(p.lora_request)) for p in ready
        ]
        results = self.engine.beam_search(
            [p.tokens for p in ready], scoped, progress=bool(use_tqdm)
        )

        def sequence(prompt: Prompt, beam: kvfork.Output) -> BeamSearchSequence:
            tokens = prompt.tokens + beam.token_ids
            ranker = Ranker(self.engine, False, prompt)
            return BeamSearchSequence(
                tokens,
                ranker.of_tokens(tokens, len(prompt.tokens), 2 * own.beam_width),
                beam.cumulative_logprob,
                self._spelled(tokens, params.skip_special_tokens),
                beam.finish_reason,
            )

        return [
            BeamSearchOutput([sequence(prompt, one) for one in result.outputs])
            for prompt, result in zip(ready, results, strict=True)
        ]

    def classify(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        client = self.engine.client
        spec = client.limits.need_classifier()
        tokenizing = WholeTokenizing(client.limits, **tokenization_kwargs or {})
        ready = self._adapted(tokenizing.prompts(prompts), lora_request)
        params = one_each(pooling_params, len(ready), PoolingParams)
        own = [Unplanted(p.tokens, salt_of(p.cache_salt), name_of(p.lora_request)) for p in ready]
        logits = blocking.run(client, RewardsCall(client, own))
        rows = zip(ready, params, logits.tolist(), activated(spec, logits).tolist(), strict=True)
        return [
            ClassificationRequestOutput(
                str(next(self._ids)),
                ClassificationOutput(raw if one.use_activation is False else probs),
                prompt.tokens,
            )
            for prompt, one, raw, probs in rows
        ]

    def reward(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "kvfork does not support LLM.reward, which has a row for each token: use classify, or "
            "llm.engine.rewards with a prompt for each position that is wanted"
        )

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Gives the cache's memory back. The weights stay, at any level."""
        self.engine.release_cache()

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """The next call takes the memory again by itself."""
        return True

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        self.engine.release_cache()
        return True

    def _tokenizing(self, given: Mapping[str, Any] | None, **usual: Any) -> Tokenizing:
        tokenizer, longest = self.engine.client.tokenizer, self.engine.max_model_len
        return Tokenizing(tokenizer, longest, **usual | dict(given or {}))

    def _adapted(self, prompts: list[Prompt], lora_request: Any) -> list[Prompt]:
        requests = self._loras.for_prompts(lora_request, len(prompts))
        return [p._replace(lora_request=one) for p, one in zip(prompts, requests, strict=True)]

    def _grammar(self, given: Any) -> kvfork.StructuredOutputsParams | None:
        grammar = grammar_of(given)
        return (
            replace(grammar, disable_any_whitespace=True) if grammar and self._compact else grammar
        )

    def _spelled(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        if (tokenizer := self.engine.tokenizer) is None:
            return ""
        return str(tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def _generate(self, prompts: list[Prompt], params: Params, bar: Any) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        given = one_each(params, len(prompts), SamplingParams)
        prompts = [
            prompt._replace(tokens=prompt.tokens[-(one.truncate_prompt_tokens or 0) :])
            for prompt, one in zip(prompts, given, strict=True)
        ]
        own = each("prompt", self._params, prompts, given)
        results = self.engine.generate([one.tokens for one in prompts], own, progress=bool(bar))
        return list(map(self._output, prompts, results, given))

    def _params(self, prompt: Prompt, given: SamplingParams) -> kvfork.SamplingParams:
        own = own_params(given)
        # vLLM stops at the end of the context, where kvfork's own classes refuse to begin.
        room = max(1, self.engine.max_model_len - len(prompt.tokens))
        banning = [BadWords(given.bad_words, self.get_tokenizer())] if given.bad_words else []
        listing = min(max(own.top_logprobs, LEAST_LISTED), self.engine.client.tokenizer.vocab)
        return replace(
            own,
            seed=self._seeds.getrandbits(63) if own.seed is None else own.seed,
            max_tokens=min(own.max_tokens or room, room),
            min_tokens=min(own.min_tokens, room),
            top_logprobs=0 if given.logprobs is None else listing,
            logprobs_mode=self._mode,
            logits_processors=[*banning, *own.logits_processors],
            structured_outputs=self._grammar(given.structured_outputs),
            cache_salt=prompt.cache_salt,
            lora=name_of(prompt.lora_request),
            return_routed_experts=self._routed,
            routed_experts_prompt_start=given.routed_experts_prompt_start,
        )

    def _output(
        self, source: Prompt, result: kvfork.Result, given: SamplingParams
    ) -> RequestOutput:
        ranker, prompt = Ranker(self.engine, given.detokenize, source), source.tokens
        top, of_prompt = (
            listed("logprobs", given.logprobs),
            listed("prompt_logprobs", given.prompt_logprobs),
        )
        outputs = [
            CompletionOutput(
                one.index,
                one.text if given.detokenize else "",
                one.token_ids,
                None if top is None else one.cumulative_logprob,
                None if top is None else ranker.of_output(prompt, one, top),
                one.finish_reason,
                one.stop_reason,
                source.lora_request,
                None if one.routed_experts is None else np.array(one.routed_experts, np.int32),
            )
            for one in result.outputs
        ]
        scored = None if of_prompt is None else [None, *ranker.of_tokens(prompt, 1, of_prompt)]
        request_id = str(next(self._ids))
        return RequestOutput(
            request_id, source.text, prompt, scored, outputs, lora_request=source.lora_request
        )
