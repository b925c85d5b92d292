"""vLLM's `lora_request`: an adapter is loaded when a call first names it."""

from dataclasses import dataclass
from typing import Any

import kvfork
from kvfork.models.lora import MAX_LORAS


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # Read it again, even if it is loaded.


class Loras:
    """Past the limit, the one that was used longest ago is unloaded."""

    def __init__(self, llm: kvfork.LLM) -> None:
        self._llm = llm
        self._loaded: dict[str, None] = {}

    def for_prompts(self, given: Any, count: int) -> list[Any]:
        """The request of each prompt, or None. vLLM's own class will do too."""
        requests = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(requests) != count:
            raise ValueError(f"got {len(requests)} of lora_request for {count} prompts")
        wanted = {name_of(one): one for one in requests if one is not None}
        if len(wanted) > MAX_LORAS:
            raise ValueError(f"lora_request names {len(wanted)} LoRAs; the limit is {MAX_LORAS}")
        for name, request in wanted.items():
            assert name
            if name not in self._loaded and len(self._loaded) >= MAX_LORAS:
                self._llm.unload_lora(spare := next(o for o in self._loaded if o not in wanted))
                del self._loaded[spare]
            if name not in self._loaded or getattr(request, "load_inplace", False):
                self._llm.load_lora(name, request.lora_path)
            self._loaded[name] = self._loaded.pop(name, None)
        return requests


def name_of(request: Any) -> str | None:
    """vLLM goes by the id alone, and so runs the wrong adapter if two have one id."""
    if request is None:
        return None
    if not (hasattr(request, "lora_int_id") and hasattr(request, "lora_path")):
        raise TypeError(f"lora_request must be a LoRARequest, not {type(request).__name__}")
    if not request.lora_path:
        raise ValueError("lora_request has no lora_path")
    return f"{request.lora_int_id}:{request.lora_path}"
