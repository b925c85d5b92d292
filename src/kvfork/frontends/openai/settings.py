"""What a server is set up with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfork.arguments.checks import integer, number
from kvfork.arguments.sizes import parse_bytes
from kvfork.params import MAX_SAMPLES


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str | None = None
    api_key: str | Sequence[str] | None = field(default=None, repr=False)  # Any one will do.
    shared_cache: bool = False
    parse_reasoning: bool = False
    max_body_size: int = 16 << 20
    max_n: int = 1024
    max_prompts: int = 2048
    max_samples: int = 16_384
    max_queue: int = 1024
    body_timeout: float = 15
    shutdown_timeout: float = 600

    def __post_init__(self) -> None:
        if not all(self.api_keys):
            raise ValueError("the API key is empty")
        vars(self)["max_body_size"] = parse_bytes("max_body_size", self.max_body_size)
        integer("max_n", self.max_n, 1, MAX_SAMPLES)
        for name in ("max_body_size", "max_prompts", "max_samples", "max_queue"):
            integer(name, getattr(self, name), 1)
        number("body_timeout", self.body_timeout, above=0)
        number("shutdown_timeout", self.shutdown_timeout, 0)

    @property
    def api_keys(self) -> list[str]:
        keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()
        return [key.strip() for key in keys]
