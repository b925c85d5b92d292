"""The sampling parameters of a request that does not give them."""

from typing import Any

from pydantic import ValidationError

from kvfork.client.client import Client
from kvfork.frontends.openai.errors import invalid
from kvfork.frontends.openai.protocol import Sampling
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.loading.generation_config import read_sampling_defaults


def chosen_defaults(client: Client, settings: ServerSettings) -> dict[str, Any]:
    if (source := settings.generation_config) == "vllm":
        return {}
    defaults = (
        client.facts.sampling_defaults if source == "auto" else read_sampling_defaults(source)
    )
    try:
        return Sampling.model_validate(defaults).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ValueError(f"the generation config's {invalid(error.errors())}") from None


def notice(client: Client, settings: ServerSettings) -> str | None:
    """What to say of them at the start."""
    chosen = chosen_defaults(client, settings)
    listed = ", ".join(f"{k}={v}" for k, v in (chosen or client.facts.sampling_defaults).items())
    if chosen:
        return f"sampling defaults: {listed}"
    if listed and settings.generation_config == "vllm":
        unused = f"the model's sampling defaults ({listed}) are not in use"
        return f"{unused}: --generation-config auto takes them"
    return None
