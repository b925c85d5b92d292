"""vLLM's offline API, with its arguments, defaults and results. See docs/migrating.md."""

from kvfork.compat.vllm.llm import LLM
from kvfork.compat.vllm.lora import LoRARequest
from kvfork.compat.vllm.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestOutput,
)
from kvfork.compat.vllm.params import (
    BeamSearchParams,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
