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
from kvfork.compat.vllm.pooling import (
    ClassificationOutput,
    ClassificationRequestOutput,
    PoolingParams,
)

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
