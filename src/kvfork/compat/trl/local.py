"""Rollouts in the trainer's process, with a branch for each episode."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from kvfork.branch import Branch
from kvfork.compat.trl.correction import Precision
from kvfork.compat.trl.episode import Episode, Turn, alike
from kvfork.compat.trl.settings import tokenizer_of
from kvfork.llm import LLM
from kvfork.params import SamplingParams

ENGINES: WeakKeyDictionary[Any, LLM] = WeakKeyDictionary()  # Each ends with its trainer.


class LocalSampler:
    logprobs_modes: Sequence[str] = ("sampling", "raw")

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        for name in options.keys() & {"admin_key", "api_key"}:
            raise TypeError(f"{name} is for a server: give rollout its URL as `server`")
        options = _defaults(trainer) | dict(options)
        if trainer in ENGINES:
            ENGINES[trainer].load_weights(trainer.model)
        else:
            ENGINES[trainer] = LLM(trainer.model, tokenizer_of(trainer), **options)
        self._llm, self._trainer = ENGINES[trainer], trainer
        self._branches: dict[Episode, Branch] = {}
        self.max_length = self._llm.max_model_len
        self.precision = Precision(*map(options.get, Precision._fields))

    def draw(self, wanted: Mapping[Episode, SamplingParams]) -> dict[Episode, Turn]:
        branches = self._branches
        for episode in branches.keys() - wanted.keys():
            branches.pop(episode).free()
        for episode, branch in branches.items():
            branch.append(episode.tokens[len(branch.token_ids) :])
        for prompt, group in alike(one for one in wanted if one not in branches).items():
            with self._llm.branch(prompt) as root:
                branches.update(zip(group, root.fork(len(group)), strict=True))
        outputs = self._llm.extend([branches[one] for one in wanted], list(wanted.values()))
        return {
            episode: Turn(output.token_ids, output.token_logprobs)
            for episode, output in zip(wanted, outputs, strict=True)
        }

    def score(self, episodes: list[Episode]) -> list[list[float]]:
        prompts = [tuple(episode.prompt) for episode in episodes]
        roots = {prompt: self._llm.branch(prompt) for prompt in set(prompts)}
        completions = [episode.completion for episode in episodes]
        return self._llm.logprobs(
            [roots[p] for p in prompts], completions, self._trainer.temperature
        )

    def close(self) -> None:
        while self._branches:
            self._branches.popitem()[1].free()
        # For the backward pass. The next rollout loads the weights in any case.
        self._llm.release_cache(weights=self._trainer.args.vllm_enable_sleep_mode)


def _defaults(trainer: Any) -> dict[str, Any]:
    device = trainer.accelerator.device
    defaults = {"merge": True, "device": str(device) if device.type == "cuda" else "cpu"}
    if trainer.args.cast_lm_head_to_fp32:  # An engine has one dtype, and 16 bits would undo this.
        defaults["dtype"] = "float32"
    return defaults
