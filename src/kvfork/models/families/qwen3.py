"""Qwen3: Llama with a norm on each query and key head, and a window in some layers."""

from transformers import PreTrainedConfig

from kvfork.models.families.config import read_windows
from kvfork.models.families.llama import llama_like
from kvfork.models.spec import ModelSpec


def spec(config: PreTrainedConfig) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(
        config, windows=read_windows(config), qkv_bias=bias, output_bias=bias, head_norms=True
    )
