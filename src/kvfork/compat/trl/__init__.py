"""Rollouts for TRL's `GRPOTrainer(rollout_func=rollout)`. See docs/training.md."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from kvfork.compat.trl.correction import correct, reads_logprobs
from kvfork.compat.trl.episode import Episode, Sampler, take_turn
from kvfork.compat.trl.local import LocalSampler
from kvfork.compat.trl.remote import RemoteSampler
from kvfork.compat.trl.settings import is_plain, prompt_tokens, sampling_params, tokenizer_of
from kvfork.compat.trl.tools import check_tools, hand_over, run_tools

__all__ = ["rollout"]


def rollout(
    prompts: list[Any], trainer: Any, *, server: str | None = None, **options: Any
) -> dict[str, list[Any]]:
    """One completion for each of the trainer's prompts, which it has repeated already.

    `options` are arguments of `LLM`, or with `server` its `admin_key` and `api_key`. Give them with
    `functools.partial`.
    """
    if trainer.tools:
        check_tools(trainer, prompts)
    params, ids = sampling_params(trainer), prompt_tokens(trainer, prompts)
    sampler: Sampler = (
        LocalSampler(trainer, options)
        if server is None
        else RemoteSampler(trainer, server, options)
    )
    with closing(sampler):
        correct(trainer, sampler.precision)
        # The trainer's logprobs are at its temperature, with nothing cut off or penalised.
        exact = {"sampling": is_plain(params, trainer.temperature), "raw": trainer.temperature == 1}
        mode = next((mode for mode in sampler.logprobs_modes if exact[mode]), None)
        if mode == "raw":
            params = replace(params, logprobs_mode="raw")

        episodes = [Episode(tokens) for tokens in ids]
        take_turn(sampler, episodes, params)
        if trainer.tools:
            episodes, outcome = run_tools(trainer, prompts, episodes, sampler, params)
        if not mode and (reads_logprobs(trainer) or (server is None and _is_wrapped(trainer))):
            drawn = [episode for episode in episodes if episode.completion]
            for episode, scores in zip(drawn, sampler.score(drawn), strict=True):
                episode.rescore(scores)
    for episode in episodes:
        if not episode.completion:
            episode.leave_out(sampler.max_length, tokenizer_of(trainer).eos_token_id)
    output: dict[str, list[Any]] = {
        "prompt_ids": [episode.prompt for episode in episodes],
        "completion_ids": [episode.completion for episode in episodes],
        "logprobs": [episode.logprobs for episode in episodes],
    }
    if trainer.tools or not all(all(episode.mask) for episode in episodes):
        output["env_mask"] = [episode.mask for episode in episodes]
    if trainer.tools:
        hand_over(trainer, episodes, outcome)
    return output


def _is_wrapped(trainer: Any) -> bool:
    """In a function of the user's, which may read the logprobs."""
    function = trainer.rollout_func
    return (function.func if isinstance(function, partial) else function) is not rollout
