"""The cache of a model that has no family, from the keys that configs have in common."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from kvfork.arguments.checks import integer
from kvfork.models.cache import Precision
from kvfork.planner.cache_size import CacheSize, replication_note

Config = Mapping[str, Any]

_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "windowed"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), "recurrent"),
    **dict.fromkeys(("mlp", "moe"), "none"),
}
# Each of these changes the cache in a way that the formulas below do not cover.
_UNSIZED_KEYS = (
    "is_encoder_decoder",
    "block_configs",
    "cla_share_factor",
    "compress_ratios",
    "cross_attention_layers",
    "global_head_dim",
    "index_head_dim",
    "n_recurrent_loops",
    "num_global_key_value_heads",
    "num_key_value_heads_per_layer",
    "per_layer_config",
    "swa_num_key_value_heads",
    "total_ut_steps",
)
_UNSIZED_TYPES = ("cpmant", "longcat_flash", "mimo_v2_flash")  # No key gives these away.
_RECURRENT_KEY = re.compile(r"mamba|^ssm_|^linear_|^lru_|^conv_|^state_size$|^attn_type_list$")
# Nested configs leave out values that equal their class's default, which here is not
# hidden size / heads.
_DEFAULT_HEAD_DIMS = {"gemma": 256, "gemma2": 256, "gemma3_text": 256, "qwen3": 128}


def guess_size(config: Config, precision: Precision, devices: int) -> CacheSize:
    for key in _TEXT_CONFIGS:
        if isinstance(config.get(key), dict):
            config = config[key]
    if isinstance(config.get("attn_config"), dict):
        config = {**config["attn_config"], **config}
    for key in _UNSIZED_KEYS:
        if config.get(key):
            raise ValueError(f"the planner has no rule for {key}")
    if config.get("model_type") in _UNSIZED_TYPES:
        raise ValueError("the planner has no rule for its layers")
    kinds = _layer_kinds(config)
    layers = kinds["full"] + kinds["windowed"]
    if not layers:
        raise ValueError("none of its layers attends")
    heads, values, replicated = _heads_per_layer(config, devices)
    notes = []
    if kinds["windowed"] or (_window(config) and not config.get("layer_types")):
        which = f"{kinds['windowed']} of {kinds.total()}" if kinds["windowed"] else "Some or all"
        notes.append(
            f"{which} layers have a window of {_window(config) or 'some'} tokens. They are counted "
            "at full length: an engine that frees blocks outside the window needs less."
        )
    if kinds["recurrent"]:
        notes.append(
            f"{kinds['recurrent']} of {kinds.total()} layers are recurrent. Their state, of a "
            f"fixed size per sequence, is not counted; only the {layers} that attend are."
        )
    if replicated:
        notes.append(replication_note(replicated, devices))
    context = _optional(config, "max_position_embeddings", "n_positions", "seq_length")
    head_bytes = values * precision.value_bytes + precision.scale_bytes
    return CacheSize(layers * heads * head_bytes, context, tuple(notes))


def _layer_kinds(config: Config) -> Counter[str]:
    """How many of the layers that keep a cache of their own are of each kind."""
    listed = config.get("layer_types") or config.get("layers_block_type")
    if listed:
        if unknown := [name for name in listed if name not in _LAYER_KINDS]:
            raise ValueError(f"the planner has no rule for layers of type {unknown[0]}")
        kinds = [_LAYER_KINDS[name] for name in listed]
    else:
        names = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
        count = integer(names[0], _required(config, *names), high=10**5)
        period = _optional(config, "full_attention_interval", "attn_layer_period")
        if period:
            offset = config.get("attn_layer_offset", period - 1)
            kinds = ["full" if i % period == offset else "recurrent" for i in range(count)]
        elif hints := [key for key in config if _RECURRENT_KEY.search(key)]:
            raise ValueError(f"it has {hints[0]}, and no layer_types to say which layers attend")
        else:
            kinds = ["full"] * count
    shared = integer("num_kv_shared_layers", config.get("num_kv_shared_layers") or 0, 0, len(kinds))
    return Counter(kinds[: len(kinds) - shared])


def _heads_per_layer(config: Config, devices: int) -> tuple[int, int, str | None]:
    """The heads on one device, each one's values per token, and what is replicated, if anything."""
    if rank := _optional(config, "kv_lora_rank"):
        rotary = integer("qk_rope_head_dim", config.get("qk_rope_head_dim"), 0)
        return 1, rank + rotary, "The latent cache" if devices > 1 else None
    heads = _required(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    elif config.get("multi_query_attention"):
        kv_heads = _optional(config, "multi_query_group_num") or 1
    else:
        names = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "n_kv_heads")
        kv_heads = _optional(config, *names, "num_query_groups", "num_attention_groups") or heads
    head_dim = (
        _optional(config, "head_dim", "kv_channels", "attention_head_dim")
        or _DEFAULT_HEAD_DIMS.get(config.get("model_type", ""))
        or _required(config, "hidden_size", "n_embd", "n_embed", "d_model", "dim") // heads
    )
    value_dim = _optional(config, "v_head_dim") or head_dim
    per_head = integer("the head size", head_dim, 1) + value_dim
    replicated = f"The cache of {kv_heads} key-value head(s)" if kv_heads % devices else None
    return -(-kv_heads // devices), per_head, replicated


def _window(config: Config) -> object:
    if config.get("use_sliding_window") is False:
        return None
    return config.get("sliding_window") or config.get("attention_chunk_size")


def _optional(config: Config, *names: str) -> int | None:
    return next((integer(n, config[n], 1) for n in names if config.get(n) is not None), None)


def _required(config: Config, *names: str) -> int:
    value = _optional(config, *names)
    if value is None:
        raise ValueError(f"it has no {names[0]}")
    return value
