"""A trainer's sampling settings and prompts, in kvfork's terms."""

from dataclasses import replace
from typing import Any

import torch

from kvfork.params import SamplingParams

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Of `generation_kwargs`, which has transformers' names or vLLM's.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
TAKEN = (*_SETTINGS, *_RENAMED.values(), "presence_penalty", "frequency_penalty")
_ENDING = ("seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos")
_NO_EFFECT = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")


def tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def sampling_params(trainer: Any) -> SamplingParams:
    given = {name: getattr(trainer, name) for name in _SETTINGS}
    given["max_tokens"] = trainer.max_completion_length
    given["stop_token_ids"] = getattr(trainer, "eos_token_ids", tokenizer_of(trainer).eos_token_id)
    more = dict(trainer.args.generation_kwargs or {})
    if suppressed := more.pop("suppress_tokens", None):
        given["logit_bias"] = dict.fromkeys(suppressed, -1e9)
    greedy = not more.pop("do_sample", True)
    for name, value in more.items():
        if _RENAMED.get(name, name) in TAKEN:
            given[_RENAMED.get(name, name)] = value
        elif name not in _NO_EFFECT and value is not None:
            raise ValueError(f"rollout does not support {name} in generation_kwargs")
    given["top_k"] = max(0, given["top_k"] or 0)
    if isinstance(given["stop_token_ids"], int):
        given["stop_token_ids"] = [given["stop_token_ids"]]
    if greedy:
        given["temperature"] = 0
    # The trainer seeds PyTorch's generator, and its checkpoints keep that.
    given["seed"] = int(torch.randint(1 << 62, ()))
    return SamplingParams(
        **{name: value for name, value in given.items() if value is not None},
        ignore_eos=True,
        logprobs_mode="sampling",
    )


def is_plain(params: SamplingParams, temperature: float) -> bool:
    """Whether they sample at that temperature, with nothing cut off or penalised."""
    ending = {name: getattr(params, name) for name in _ENDING}
    return params == replace(
        SamplingParams(temperature=temperature, logprobs_mode="sampling"), **ending
    )


def prompt_tokens(trainer: Any, prompts: list[Any]) -> list[list[int]]:
    """As the trainer's own generation makes them, each with the tools of its environment."""
    for message in (one for prompt in prompts if not isinstance(prompt, str) for one in prompt):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if (kind := part.get("type")) != "text":
                raise ValueError(f"rollout takes only text, not a part of type {kind!r}")
    return [list(tokens) for tokens in trainer._tokenize_prompts(prompts)[0]]
