"""Mistral: Llama with no biases, and one window for every layer."""

from transformers import PreTrainedConfig

from kvfork.models.families.llama import llama_like
from kvfork.models.spec import ModelSpec


def spec(config: PreTrainedConfig) -> ModelSpec:
    return llama_like(config, windows=[config.sliding_window] * config.num_hidden_layers)
