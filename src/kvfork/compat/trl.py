"""Rollouts for TRL's `GRPOTrainer(rollout_func=rollout)`. See docs/training.md."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvfork.llm import LLM
from kvfork.params import SamplingParams

__all__ = ["rollout"]

_ENGINES: WeakKeyDictionary[Any, LLM] = WeakKeyDictionary()  # Each ends with its trainer.
_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Of `generation_kwargs`, which has transformers' names or vLLM's.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
_TAKEN = (*_SETTINGS, *_RENAMED.values(), "presence_penalty", "frequency_penalty")
_ENDING = ("seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos")
_NO_EFFECT = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")


def rollout(prompts: list[Any], trainer: Any, **options: Any) -> dict[str, list[Any]]:
    """One completion for each of the trainer's prompts, which it has repeated already.

    `options` are arguments of `LLM`: give them with `functools.partial`.
    """
    if getattr(trainer, "tools", None):
        raise ValueError("rollout does not support the trainer's tools or environments")
    params, ids = _params(trainer), [_tokens(prompt, trainer) for prompt in prompts]
    llm = _engine(trainer, options)
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, tokens in enumerate(ids):
        groups.setdefault(tuple(tokens), []).append(index)
    each = [replace(params, n=len(members)) for members in groups.values()]
    try:
        results = llm.generate(list(groups), each, progress=False)
        drawn = {
            index: output
            for members, result in zip(groups.values(), results, strict=True)
            for index, output in zip(members, result.outputs, strict=True)
        }
        completions = [drawn[index].token_ids for index in range(len(ids))]
        logprobs = [drawn[index].token_logprobs for index in range(len(ids))]
        # The trainer's own are at its temperature, with nothing cut off or penalised.
        plain = SamplingParams(temperature=trainer.temperature, logprobs_mode="sampling")
        ending = {name: getattr(params, name) for name in _ENDING}
        if params != replace(plain, **ending):
            with ExitStack() as stack:
                roots = {one: stack.enter_context(llm.branch(one)) for one in groups}
                branches = [roots[tuple(tokens)] for tokens in ids]
                logprobs = llm.logprobs(branches, completions, trainer.temperature)
    finally:
        llm.release_cache()  # For the backward pass.
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": logprobs}


def _engine(trainer: Any, options: Mapping[str, Any]) -> LLM:
    """With the weights as they are now."""
    if trainer in _ENGINES:
        _ENGINES[trainer].load_weights(trainer.model)
    else:
        usual: dict[str, Any] = {"merge": True, "device": _device(trainer)}
        _ENGINES[trainer] = LLM(trainer.model, _tokenizer(trainer), **usual | dict(options))
    return _ENGINES[trainer]


def _device(trainer: Any) -> str:
    device = trainer.accelerator.device
    return str(device) if device.type == "cuda" else "cpu"


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _params(trainer: Any) -> SamplingParams:
    given = {name: getattr(trainer, name) for name in _SETTINGS}
    given["max_tokens"] = trainer.max_completion_length
    given["stop_token_ids"] = getattr(trainer, "eos_token_ids", _tokenizer(trainer).eos_token_id)
    more = dict(trainer.args.generation_kwargs or {})
    if suppressed := more.pop("suppress_tokens", None):
        given["logit_bias"] = dict.fromkeys(suppressed, -1e9)
    greedy = not more.pop("do_sample", True)
    for name, value in more.items():
        if _RENAMED.get(name, name) in _TAKEN:
            given[_RENAMED.get(name, name)] = value
        elif name not in _NO_EFFECT and value is not None:
            raise ValueError(f"rollout does not support {name} in generation_kwargs")
    given["top_k"] = max(0, given["top_k"] or 0)
    if isinstance(given["stop_token_ids"], int):
        given["stop_token_ids"] = [given["stop_token_ids"]]
    if greedy:
        given["temperature"] = 0
    return SamplingParams(
        **{name: value for name, value in given.items() if value is not None},
        seed=int(
            torch.randint(1 << 62, ())
        ),  # The trainer seeds this, and its checkpoints keep it.
        ignore_eos=True,
        logprobs_mode="sampling",
    )


def _tokens(prompt: Any, trainer: Any) -> list[int]:
    """As the trainer's own generation would make them."""
    tokenizer = _tokenizer(trainer)
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    for message in prompt:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if part.get("type") != "text":
                raise ValueError(
                    f"rollout takes only text, not a part of type {part.get('type')!r}"
                )
    text = trainer.processing_class.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        tokenize=False,
        **trainer.chat_template_kwargs,
    )
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])
