"""What a server is set up with."""

from dataclasses import dataclass, field

from kvfork.core.checks import integer, number
from kvfork.core.sizes import parse_bytes
from kvfork.params import MAX_SAMPLES


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    parse_reasoning: bool = False
    max_body_size: int = 16 << 20
    max_n: int = 1024
    max_prompts: int = 2048
    max_samples: int = 16_384
    max_queue: int = 1024
    body_timeout: float = 15
    shutdown_timeout: float = 600

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty")
        vars(self)["max_body_size"] = parse_bytes("max_body_size", self.max_body_size)
        integer("max_n", self.max_n, 1, MAX_SAMPLES)
        for name in ("max_body_size", "max_prompts", "max_samples", "max_queue"):
            integer(name, getattr(self, name), 1)
        number("body_timeout", self.body_timeout, above=0)
        number("shutdown_timeout", self.shutdown_timeout, 0)
