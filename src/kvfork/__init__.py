"""kvfork: fork() for a language model's KV cache."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvfork.scheduler.closed_form import cow_memory_simulator

if TYPE_CHECKING:
    from kvfork.async_llm import AsyncLLM
    from kvfork.branch import Branch
    from kvfork.client.remote import ServerClient
    from kvfork.compat.transformers import hf_generate
    from kvfork.llm import LLM
    from kvfork.outputs import Delta, Output, Result, Stats, Vote
    from kvfork.params import BeamSearchParams, SamplingParams, StructuredOutputsParams
    from kvfork.planner import plan

# Imported on first use, so that `import kvfork` does not import torch.
_MODULES = {
    "AsyncLLM": "async_llm",
    "BeamSearchParams": "params",
    "Branch": "branch",
    "Delta": "outputs",
    "LLM": "llm",
    "Output": "outputs",
    "Result": "outputs",
    "SamplingParams": "params",
    "ServerClient": "client.remote",
    "Stats": "outputs",
    "StructuredOutputsParams": "params",
    "Vote": "outputs",
    "hf_generate": "compat.transformers",
    "plan": "planner",
}

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchParams",
    "Branch",
    "Delta",
    "Output",
    "Result",
    "SamplingParams",
    "ServerClient",
    "Stats",
    "StructuredOutputsParams",
    "Vote",
    "cow_memory_simulator",
    "hf_generate",
    "plan",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvfork' has no attribute {name!r}")
    return getattr(import_module(f"kvfork.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
