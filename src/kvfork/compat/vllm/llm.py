"""vLLM's `LLM`."""

import inspect
import os
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

import kvfork
from kvfork.client.inputs import conversations, each, one_each
from kvfork.compat.vllm.arguments import CALL_TUNING, ENGINE_TUNING, pass_over
from kvfork.compat.vllm.bad_words import BadWords
from kvfork.compat.vllm.logprobs import LEAST_LISTED, Ranker
from kvfork.compat.vllm.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    RequestOutput,
)
from kvfork.compat.vllm.params import BeamSearchParams, SamplingParams, listed, own_params, shape_of

Params = SamplingParams | Sequence[SamplingParams] | None
_Prompt = tuple[str | None, list[int]]

_OWN = inspect.signature(kvfork.LLM).parameters.keys()
_DTYPES = {"half": "float16", "float": "float32"}
_MODES = {"raw_logprobs": "raw", "processed_logprobs": "sampling"}
_OF_GENERATION_CONFIG = (
    "repetition_penalty", "presence_penalty", "frequency_penalty", "temperature", "top_k", "top_p",
    "min_p", "max_new_tokens", "skip_special_tokens",
)  # fmt: skip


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
        **others: Any,
    ) -> None:
        own = {name: others.pop(name) for name in others.keys() & _OWN if others[name] is not None}
        others = {name: value for name, value in others.items() if name not in _OWN}
        pass_over("LLM", others, ENGINE_TUNING, [*_OWN, *inspect.signature(LLM).parameters])
        if logprobs_mode not in _MODES:
            raise ValueError(f"logprobs_mode must be {' or '.join(_MODES)}, not {logprobs_mode!r}")
        if kv_cache_dtype not in ("auto", "int8"):
            raise ValueError(f"kv_cache_dtype must be auto or int8, not {kv_cache_dtype!r}")
        words: Any = tokenizer
        if tokenizer_revision not in (None, revision):
            words = AutoTokenizer.from_pretrained(tokenizer or model, revision=tokenizer_revision)
        usual: dict[str, Any] = {
            "merge": True,
            "kv_dtype": kv_cache_dtype,
            "kv_memory": kv_cache_memory_bytes,
        }
        self.engine = kvfork.LLM(
            model,
            words,
            dtype=_DTYPES.get(dtype, dtype),
            quantization=None if quantization in ("gguf", "mxfp4") else quantization,
            revision=revision,
            max_model_len=None if max_model_len == -1 else max_model_len,
            **usual | own,
        )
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
                    source, revision=revision or "main"
                ).to_diff_dict()
        config |= self._overrides
        found = {name: config[name] for name in _OF_GENERATION_CONFIG if name in config}
        max_tokens = found.pop("max_new_tokens", None) or 16
        return SamplingParams.from_optional(**found, max_tokens=max_tokens)

    def generate(
        self,
        prompts: Any = None,
        sampling_params: Params = None,
        *,
        use_tqdm: Any = True,
        prompt_token_ids: Any = None,  # Of earlier releases.
        **others: Any,
    ) -> list[RequestOutput]:
        pass_over("generate", others, CALL_TUNING, ["sampling_params", "use_tqdm"])
        given = prompts if prompt_token_ids is None else prompt_token_ids
        return self._generate(self._prompts(given), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: Any = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        pass_over("chat", others, CALL_TUNING, inspect.signature(self.chat).parameters)
        codec = self.engine.client.codec
        options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }

        def rendered(conversation: Any) -> _Prompt:
            text = codec.render(conversation, options)
            return text, codec.encode_rendered(text)

        prompts = each("conversation", rendered, conversations(messages))
        return self._generate(prompts, sampling_params, use_tqdm)

    def beam_search(
        self, prompts: Any, params: BeamSearchParams, *, use_tqdm: Any = False, **others: Any
    ) -> list[BeamSearchOutput]:
        pass_over("beam_search", others, CALL_TUNING, ["use_tqdm"])
        own = kvfork.BeamSearchParams(
            beam_width=params.beam_width,
            max_tokens=params.max_tokens,
            length_penalty=params.length_penalty,
            ignore_eos=params.ignore_eos,
            structured_outputs=shape_of(params.structured_outputs),
        )
        ids, ranker = [tokens for _, tokens in self._prompts(prompts)], Ranker(self.engine, False)

        def sequence(prompt: list[int], beam: kvfork.Output) -> BeamSearchSequence:
            tokens = prompt + beam.token_ids
            return BeamSearchSequence(
                tokens,
                ranker.of_tokens(tokens, len(prompt), 2 * own.beam_width),
                beam.cumulative_logprob,
                self._spelled(tokens, params.skip_special_tokens),
                beam.finish_reason,
            )

        return [
            BeamSearchOutput([sequence(result.prompt_token_ids, one) for one in result.outputs])
            for result in self.engine.beam_search(ids, own, progress=bool(use_tqdm))
        ]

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

    def _prompts(self, given: Any) -> list[_Prompt]:
        if not isinstance(given, str | Mapping):
            given = given.tolist() if hasattr(given, "tolist") else list(given)
        single = isinstance(given, str | Mapping) or (given and isinstance(given[0], Integral))
        return each("prompt", self._prompt, [given] if single else given)

    def _prompt(self, given: Any) -> _Prompt:
        text = given if isinstance(given, str) else None
        if isinstance(given, Mapping):
            for name in given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
                if given[name]:
                    raise ValueError(f"kvfork does not support {name}")
            text = given.get("prompt")
            given = given.get("prompt_token_ids", text)
        elif isinstance(given, list) and given and isinstance(given[0], Mapping):
            raise TypeError("messages are for llm.chat")
        with self.engine.branch(given) as root:
            return text, root.token_ids

    def _spelled(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        if (tokenizer := self.engine.tokenizer) is None:
            return ""
        return str(tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def _generate(self, prompts: list[_Prompt], params: Params, bar: Any) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        given = one_each(params, len(prompts), SamplingParams)
        ids = [
            tokens[-(one.truncate_prompt_tokens or 0) :]
            for (_, tokens), one in zip(prompts, given, strict=True)
        ]
        own = each("prompt", self._params, ids, given)
        results = self.engine.generate(ids, own, progress=bool(bar))
        return list(map(self._output, (text for text, _ in prompts), results, given))

    def _params(self, prompt: list[int], given: SamplingParams) -> kvfork.SamplingParams:
        own = own_params(given)
        # vLLM stops at the end of the context, where kvfork's own classes refuse to begin.
        room = max(1, self.engine.max_model_len - len(prompt))
        banning = [BadWords(given.bad_words, self.get_tokenizer())] if given.bad_words else []
        return replace(
            own,
            seed=self._seeds.getrandbits(63) if own.seed is None else own.seed,
            max_tokens=min(own.max_tokens or room, room),
            min_tokens=min(own.min_tokens, room),
            top_logprobs=0 if given.logprobs is None else max(own.top_logprobs, LEAST_LISTED),
            logprobs_mode=self._mode,
            logits_processors=[*banning, *own.logits_processors],
        )

    def _output(
        self, text: str | None, result: kvfork.Result, given: SamplingParams
    ) -> RequestOutput:
        ranker, prompt = Ranker(self.engine, given.detokenize), result.prompt_token_ids
        top, of_prompt = listed("logprobs", given.logprobs), given.prompt_logprobs
        outputs = [
            CompletionOutput(
                one.index,
                one.text if given.detokenize else "",
                one.token_ids,
                None if top is None else one.cumulative_logprob,
                None if top is None else ranker.of_output(prompt, one, top),
                one.finish_reason,
                one.stop_reason,
            )
            for one in result.outputs
        ]
        scored = None if of_prompt is None else [None, *ranker.of_tokens(prompt, 1, int(of_prompt))]
        return RequestOutput(str(next(self._ids)), text, prompt, scored, outputs)
