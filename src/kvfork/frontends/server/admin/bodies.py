"""The bodies of the admin routes: vLLM's, and one of SGLang's."""

from typing import Annotated, Literal

from pydantic import Field

from kvfork.engine.updates import Running
from kvfork.frontends.openai.objects import Many, Object
from kvfork.params import MAX_LORA_NAME

Name = Annotated[str, Field(min_length=1, max_length=MAX_LORA_NAME)]
Path = Annotated[str, Field(min_length=1, max_length=4096)]


class AbortBody(Object):
    request_ids: Many[str] = Field([])  # With none, all.


class LoadLoraBody(Object):
    lora_name: Name
    lora_path: Path
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadLoraBody(Object):
    lora_name: Name
    lora_int_id: int | None = None  # vLLM ignores it too.


class FromDiskBody(Object):
    model_path: Path
    weight_version: int | str | None = None
    abort_all_requests: bool = False
    keep_pause: Literal[False] = False

    running: Running | None = None  # As in the library, and not in SGLang.

    # These cannot change what is loaded.
    flush_cache: bool = True
    is_async: bool = False
    load_format: Literal["auto", "safetensors", "pt"] = "auto"
    recapture_cuda_graph: bool = False
    token_step: int = 0
    torch_empty_cache: bool = False
