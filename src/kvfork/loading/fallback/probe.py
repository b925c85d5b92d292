"""What a transformers model asks of attention, found by watching it run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from kvfork.backends.base import AttentionParams
from kvfork.models.rotary import context_with

MAX_CONTEXT = 1 << 20

_PLAIN_OPTIONS = ("position_ids", "cache_position")  # The tensors that attention may ignore.


def context_of(config: PreTrainedConfig) -> int:
    text = config.get_text_config(decoder=True)
    sizes = (getattr(text, name, 0) for name in ("max_position_embeddings", "max_target_positions"))
    stated = next((size for size in sizes if size and size > 0), MAX_CONTEXT)
    contexts = [context_with(rope, stated) for rope in ropes_of(text)] or [stated]
    return min(min(contexts) if min(contexts) < stated else max(contexts), MAX_CONTEXT)


def ropes_of(text: PreTrainedConfig) -> list[Mapping[str, Any]]:
    """Its `rope_parameters`, which may be one set for each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [
        one for one in (rope, *rope.values()) if isinstance(one, Mapping) and one.get("rope_type")
    ]


@dataclass
class AttentionProbe:
    """A handler that records each call, and attends to nothing."""

    context: int
    layers: list[AttentionParams] = field(default_factory=list)
    inputs: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    _masks: list[tuple[Tensor, Mapping[str, Any]]] = field(default_factory=list)
    _windows: dict[int, int | None] = field(default_factory=dict)

    def mask(self, **arguments: Any) -> Tensor | None:
        rows = arguments["q_length"]
        mask = torch.ones(1, 1, rows, rows, dtype=torch.bool, device=arguments["device"]).tril()
        self._masks.append((mask, arguments))
        return mask

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _PLAIN_OPTIONS:
                what = "attention sinks (s_aux)" if name == "s_aux" else name
                raise ValueError(f"its attention takes {what}")
        if q.ndim != 3 or len(q) != len(k) or k.shape[1] != v.shape[1]:
            raise ValueError("its attention does not have one key and one value for each token")
        scale = options.get("scaling")
        scale = q.shape[2] ** -0.5 if scale is None else float(scale)
        self.layers.append(AttentionParams(scale, self._window(mask), options.get("softcap")))
        self.inputs.append((q, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def heads(self) -> tuple[int, int]:
        """The number of key heads, and a size that every layer's heads fit."""
        if not self.inputs:
            raise ValueError("its attention does not go through AttentionInterface")
        if len({(q.shape[1], k.shape[1]) for q, k, _ in self.inputs}) > 1:
            raise ValueError("its layers differ in their number of heads")
        return self.inputs[0][1].shape[1], max(x.shape[2] for qkv in self.inputs for x in qkv)

    def check_window(self, config: PreTrainedConfig) -> None:
        """transformers' cache forgets what is past the config's window, whatever the mask says."""
        text = config.get_text_config(decoder=True)
        window = getattr(text, "sliding_window", None) or self.context
        typed = getattr(text, "layer_types", None)
        if window < self.context and not typed and not any(one.window for one in self.layers):
            raise ValueError("its sliding_window is applied by its cache, but not by its mask")

    def _window(self, mask: Any) -> int | None:
        if mask is None:
            return None
        if id(mask) not in self._windows:
            made = [arguments for tensor, arguments in self._masks if tensor is mask]
            if not made:
                raise ValueError("it builds an attention mask of its own")
            try:
                self._windows[id(mask)] = _read_window(made[0], self.context)
            except IndexError:  # Its rule looks up each position in a tensor of this call.
                raise ValueError("its attention mask depends on the tokens") from None
        return self._windows[id(mask)]


class LongCache(DynamicCache):
    """Claims to hold many tokens, to show up a model that takes positions from its cache."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def _read_window(arguments: Mapping[str, Any], context: int) -> int | None:
    """Some models state their window only in the mask, so ask its rule about far positions."""
    keys = torch.arange(context, device=arguments["device"])

    def seen(query: int) -> Tensor:
        rule = {name: arguments[name] for name in ("mask_function", "use_vmap", "device")}
        mask: Any = sdpa_mask(
            batch_size=1, q_length=1, kv_length=context, q_offset=query,
            allow_is_causal_skip=False, **rule,
        )  # fmt: skip
        row: Tensor = mask.flatten()
        return row

    window = int(seen(context - 1).sum())
    for query in (0, context // 2, context - 2, context - 1):
        if not torch.equal(seen(query), (keys <= query) & (keys > query - window)):
            raise ValueError("its attention mask is neither causal nor a sliding window")
    return window if window < context else None
