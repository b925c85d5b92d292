"""What vLLM's `LLM.classify` takes and returns."""

from dataclasses import dataclass
from typing import Any

from kvfork.arguments.checks import flag
from kvfork.compat.vllm.arguments import pass_over
from kvfork.compat.vllm.prompts import Tokenizing
from kvfork.engine.limits import Limits


@dataclass
class PoolingParams:
    use_activation: bool | None = None  # None is True.


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ClassificationRequestOutput:
    request_id: str
    outputs: ClassificationOutput
    prompt_token_ids: list[int]
    num_cached_tokens: None = None
    finished: bool = True


class WholeTokenizing(Tokenizing):
    """No token is to follow a prompt, and by default it is its end that is cut off."""

    def __init__(
        self,
        limits: Limits,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        **others: Any,
    ) -> None:
        pass_over("tokenization_kwargs", others)
        super().__init__(limits.tokenizer, limits.max_length, truncation_side=truncation_side)
        self._limits = limits
        self._special = flag("add_special_tokens", add_special_tokens)
        self._kept = self._length("truncate_prompt_tokens", truncate_prompt_tokens)

    def _tokens(self, given: Any) -> list[int]:
        side: Any = self._side
        ids = self._tokenizer.encode_whole(given, special=self._special, most=self._kept, side=side)
        self._limits.check_length(len(ids))
        return ids
