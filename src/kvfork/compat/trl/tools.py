"""The turns after the first. TRL's own loop calls the tools, and kvfork draws for it."""

from copy import copy
from dataclasses import dataclass
from inspect import iscoroutinefunction, signature
from typing import Any, NamedTuple

from kvfork.compat.trl.episode import Episode, Sampler, Turn, take_turn
from kvfork.compat.trl.settings import tokenizer_of
from kvfork.params import SamplingParams


class Outcome(NamedTuple):
    """What `GRPOTrainer._tool_call_loop` returns."""

    masks: list[list[int]]
    messages: list[list[dict[str, Any]]]
    completion_ids: list[list[int]]
    logprobs: list[list[float]]
    sampling_mask: None
    calls: int
    failures: int
    images: list[list[Any]]


def check_tools(trainer: Any, prompts: list[Any]) -> None:
    if any(isinstance(prompt, str) for prompt in prompts):
        raise ValueError("with tools, each prompt must be a list of messages")
    if trainer.environment_factories and len(trainer.environments or ()) != len(prompts):
        raise ValueError("with environments, rollout needs the trainer's whole batch of prompts")


def run_tools(
    trainer: Any,
    prompts: list[Any],
    episodes: list[Episode],
    sampler: Sampler,
    params: SamplingParams,
) -> tuple[list[Episode], Outcome]:
    """Go on from the episodes' first turns, until none calls a tool or has room."""
    from trl.chat_template_utils import parse_response

    messages = [
        [parse_response(tokenizer_of(trainer), one.completion, prefix=one.prompt, tools=tools)]
        if one.completion
        else [{"role": "assistant", "content": ""}]
        for one, tools in zip(episodes, _tools_of_each(trainer, len(prompts)), strict=True)
    ]
    given = (
        [list(prompt) for prompt in prompts],
        [episode.prompt for episode in episodes],
        [list(episode.completion) for episode in episodes],
        messages,
        [list(episode.logprobs) for episode in episodes],
    )
    turns = _Turns(sampler, params, trainer.max_completion_length, episodes)
    loop = _drawing_with(trainer, turns, len(prompts))._tool_call_loop
    # A sampling mask and images. TRL 1.20 also takes the images' fields.
    outcome = Outcome(*loop(*given, *[None] * (len(signature(loop).parameters) - len(given))))

    parts = given[1], outcome.completion_ids, outcome.logprobs, outcome.masks
    ended = [Episode(*fields) for fields in zip(*parts, strict=True)]
    # The loop drops results that fill the model's context, but the engine's may be shorter.
    for episode, said in zip(ended, outcome.messages, strict=True):
        if len(episode.tokens) >= sampler.max_length and said[-1]["role"] == "tool":
            episode.drop_supplied()
            while said[-1]["role"] == "tool":
                said.pop()
    return ended, outcome


def hand_over(trainer: Any, episodes: list[Episode], outcome: Outcome) -> None:
    """The trainer runs its loop on whatever `rollout_func` returns. Answer that one call."""
    drawn = [list(episode.completion) for episode in episodes]
    masks = [episode.mask for episode in episodes]

    def answer(*given: Any) -> Any:
        del trainer._tool_call_loop
        if trainer.rollout_func is None:  # `rollout` was called beside the trainer, not by it.
            return trainer._tool_call_loop(*given)
        completion_ids, logprobs = given[2], given[4]
        if completion_ids != drawn:
            raise ValueError("with tools, rollout_func must return rollout's completions unchanged")
        return outcome._replace(masks=masks, completion_ids=completion_ids, logprobs=logprobs)

    trainer._tool_call_loop = answer


@dataclass
class _Turns:
    """Stands for `GRPOTrainer._generate_single_turn`."""

    sampler: Sampler
    params: SamplingParams
    budget: int
    going: list[Episode]

    def __call__(self, sequences: list[list[int]], images: Any, *_: Any, **__: Any) -> Any:
        if images:
            raise ValueError("rollout takes only text, but a tool returned an image")
        # The loop keeps the order, and episodes with equal tokens can stand for each other.
        earlier, self.going = ((one, one.tokens) for one in self.going), []
        for tokens in sequences:
            episode, old = next((one, old) for one, old in earlier if tokens[: len(old)] == old)
            episode.supply(tokens[len(old) :])
            self.going.append(episode)
        drawn = take_turn(self.sampler, self.going, self.params, self.budget)
        turns = [drawn.get(episode, Turn([], [])) for episode in self.going]
        return [turn.tokens for turn in turns], [turn.logprobs for turn in turns], None


def _drawing_with(trainer: Any, turns: _Turns, count: int) -> Any:
    """A shallow copy, so that the trainer itself is left as it was."""
    other = copy(trainer)
    vars(other).pop("_tool_call_loop", None)
    other._generate_single_turn, other.use_vllm = turns, False
    if not trainer.environment_factories:  # The trainer lists these only for a batch of its own.
        called = {tool.__name__: tool for tool in trainer.tools if not iscoroutinefunction(tool)}
        awaited = {tool.__name__: tool for tool in trainer.tools if iscoroutinefunction(tool)}
        other._sync_tool_dicts, other._async_tool_dicts = [called] * count, [awaited] * count
    return other


def _tools_of_each(trainer: Any, count: int) -> list[list[Any]]:
    if trainer.environment_factories:
        return [trainer._env_tools[name] for name in trainer._batch_environments]
    return [trainer.tools] * count
