"""What a server is set up with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvfork.arguments.checks import integer, number
from kvfork.arguments.sizes import parse_bytes
from kvfork.params import MAX_SAMPLES, MAX_TOP_LOGPROBS

LOGPROBS_MODES: dict[str, Literal["raw", "sampling"]] = {
    "raw_logprobs": "raw",
    "processed_logprobs": "sampling",
    "raw": "raw",
    "sampling": "sampling",
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str | None = None
    api_key: str | Sequence[str] | None = field(default=None, repr=False)  # Any one will do.
    admin: bool = False
    admin_key: str | None = field(default=None, repr=False)
    weights_dir: str | None = None
    shared_cache: bool = False
    parse_reasoning: bool = False
    generation_config: str = "vllm"  # vLLM's word for none; "auto" for the model's; or a folder.
    logprobs_mode: str = "raw_logprobs"
    return_tokens_as_token_ids: bool = False
    enable_return_routed_experts: bool = False
    return_sampling_mask: bool = False
    max_body_size: int = 16 << 20
    max_update_size: int | None = None  # By the model's size.
    max_logprobs: int = 20
    max_n: int = 1024
    max_prompts: int = 2048
    max_samples: int = 16_384
    max_queue: int = 1024
    max_stored_responses: int = 10_000
    max_stored_size: int = 1 << 30
    max_stored_age: float = 86_400
    body_timeout: float = 15
    shutdown_timeout: float = 600

    def __post_init__(self) -> None:
        if not all(self.api_keys):
            raise ValueError("the API key is empty")
        if self.admin_key is not None:
            vars(self)["admin_key"] = self.admin_key.strip()
            if not self.admin_key:
                raise ValueError("the admin key is empty")
        if self.weights_dir == "":
            raise ValueError("weights_dir is empty")
        if self.logprobs_mode not in LOGPROBS_MODES:
            raise ValueError(
                "logprobs_mode must be raw_logprobs or processed_logprobs, "
                f"not {self.logprobs_mode!r}"
            )
        if self.return_sampling_mask and LOGPROBS_MODES[self.logprobs_mode] == "raw":
            raise ValueError("--return-sampling-mask needs --logprobs-mode processed_logprobs")
        if self.max_logprobs == -1:  # vLLM's "no limit".
            vars(self)["max_logprobs"] = MAX_TOP_LOGPROBS
        integer("max_logprobs", self.max_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.max_update_size is not None:
            size = parse_bytes("max_update_size", self.max_update_size)
            vars(self)["max_update_size"] = integer("max_update_size", size, 1)
        for name in ("max_body_size", "max_stored_size"):
            vars(self)[name] = integer(name, parse_bytes(name, getattr(self, name)), 1)
        integer("max_n", self.max_n, 1, MAX_SAMPLES)
        for name in ("max_prompts", "max_samples", "max_queue", "max_stored_responses"):
            integer(name, getattr(self, name), 1)
        number("max_stored_age", self.max_stored_age, above=0)
        number("body_timeout", self.body_timeout, above=0)
        number("shutdown_timeout", self.shutdown_timeout, 0)

    @property
    def api_keys(self) -> list[str]:
        keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()
        return [key.strip() for key in keys]
