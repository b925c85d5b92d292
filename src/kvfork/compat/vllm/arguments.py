"""What becomes of those of vLLM's arguments that kvfork has no use for."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kvfork.arguments.names import suggestion
from kvfork.backends.choice import choose_platform
from kvfork.backends.sizing import OWN_GPU_SHARE

# They change where, how fast or how loudly vLLM works, and not what it draws.
ENGINE_TUNING = frozenset([
    "allowed_local_media_path", "allowed_media_domains", "async_scheduling", "attention_backend",
    "attention_config", "block_size", "code_revision", "compilation_config", "config_format",
    "cpu_offload_gb", "cudagraph_capture_sizes", "device_ids",
    "disable_async_output_proc", "disable_cascade_attn", "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager", "disable_log_requests", "disable_log_stats",
    "distributed_executor_backend", "enable_chunked_prefill",
    "enable_expert_parallel", "enable_extensible_kv_cache", "enable_lora",
    "enable_sleep_mode", "enforce_eager", "gpu_memory_utilization", "guided_decoding_backend",
    "ignore_patterns", "kernel_config", "language_model_only", "limit_mm_per_prompt",
    "log_level", "logging_config", "long_prefill_token_threshold", "max_cpu_loras",
    "max_cudagraph_capture_size", "max_logprobs", "max_lora_rank", "max_loras",
    "max_num_batched_tokens", "max_parallel_loading_workers",
    "max_seq_len_to_capture", "mm_processor_cache_gb", "mm_processor_kwargs", "model_impl",
    "moe_backend", "num_gpu_blocks_override", "num_scheduler_steps", "offload_group_size",
    "offload_num_in_group", "offload_params", "offload_prefetch_step", "optimization_level",
    "performance_mode", "pipeline_parallel_size", "profiler_config", "safetensors_load_strategy",
    "scheduling_policy", "served_model_name", "skip_tokenizer_init", "speculative_config",
    "swap_space", "tensor_parallel_size", "tokenizer_mode", "trust_remote_code", "use_tqdm_on_load",
    "use_v2_block_manager",
])  # fmt: skip
CALL_TUNING = frozenset(
    ["chat_template_content_format", "concurrency_limit", "mm_processor_kwargs", "priority"]
)
SAMPLING_TUNING = frozenset(
    ["flat_logprobs", "output_kind", "skip_clone", "skip_reading_prefix_cache", "stream_interval"]
)

# Those that would change a result, with the values that ask for nothing, besides None and False.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "allowed_token_ids": (),  # Of beams.
    "convert": ("auto", "none"),
    "load_format": ("auto", "safetensors", "pt", "gguf"),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    **dict.fromkeys([
        "disable_additional_properties", "disable_sliding_window",
        "enable_prompt_embeds", "extra_args", "guided_decoding",
        "guided_options_request", "hf_config_path", "hf_overrides", "logits_processors",
        "logprob_token_ids", "masked_token_ids", "pooler_config",
        "prompt_logprob_start", "prompt_logprob_token_ids", "quantization_config",
        "reasoning_parser", "repetition_detection", "return_sampling_mask", "rope_scaling",
        "rope_theta", "structural_tag", "thinking_token_budget",
        "use_beam_search", "watermark_config", "watermarking",
        "whitespace_pattern",
    ], ({}, [], "")),
}  # fmt: skip
_CLASSIFYING = {"convert": ("classify",), "runner": ("pooling",), "task": ("classify",)}
_INSTEAD = {
    "guided_decoding": "use structured_outputs",
    "guided_options_request": "use structured_outputs",
    "hf_overrides": "change the config.json of a copy",
    "logits_processors": "give them to SamplingParams",
    "use_beam_search": "use llm.beam_search",
}


def asks_to_classify(given: dict[str, Any]) -> list[str]:
    """Takes out the arguments that say so. Here it is the checkpoint that decides."""
    asking = [name for name, values in _CLASSIFYING.items() if given.get(name) in values]
    return [f"{name}={given.pop(name)!r}" for name in asking]


def warn_of_splitting(given: Mapping[str, Any]) -> None:
    """A script whose model does fit runs all the same."""
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if (size := given.get(name)) not in (None, 1):
            warnings.warn(
                f"{name}={size!r} has no effect: in kvfork the model must fit one device. "
                "data_parallel_size runs a copy on each",
                stacklevel=3,
            )


def pool_within(given: Mapping[str, Any], own: Mapping[str, Any]) -> int | None:
    """A `kv_memory` for a script that leaves part of its GPU to others. The weights get as much."""
    share = given.get("gpu_memory_utilization") or 1
    if share >= OWN_GPU_SHARE or "num_blocks" in own:
        return None
    device = choose_platform(str(own.get("device", "auto")), own.get("backend", "auto")).device
    return int(share / 2 * torch.cuda.mem_get_info(device)[1]) if device.type == "cuda" else None


def pass_over(
    called: str, given: Mapping[str, Any], tuning: Iterable[str] = (), known: Iterable[str] = ()
) -> None:
    """Refuse any that is not `tuning` and asks for something. `known` ones were taken already."""
    for name in sorted(given.keys() - tuning):
        if name not in _UNSUPPORTED:
            near = suggestion(name, [*known, *tuning])
            raise TypeError(f"{called}() does not support the argument {name!r}{near}")
        if not any(given[name] is one for one in (None, False)) and (
            given[name] not in _UNSUPPORTED[name]
        ):
            instead = f": {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise ValueError(f"kvfork does not support {called}({name}=...){instead}")
