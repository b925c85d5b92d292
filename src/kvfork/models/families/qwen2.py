"""Qwen2: Llama with biased queries, keys and values, and a window in some layers."""

from transformers import PreTrainedConfig

from kvfork.models.families.config import read_windows
from kvfork.models.families.llama import llama_like
from kvfork.models.spec import ModelSpec


def spec(config: PreTrainedConfig) -> ModelSpec:
    return llama_like(config, windows=read_windows(config), qkv_bias=True)
