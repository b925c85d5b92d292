"""What trainers read of a server's setup, under the names that vLLM gives it."""

from kvfork.client.client import Client
from kvfork.frontends.openai.replies import Json
from kvfork.frontends.openai.settings import LOGPROBS_MODES, ServerSettings
from kvfork.models.lora import MAX_LORA_RANK, MAX_LORAS

VLLM_VERSION = "0.35.0"  # Whose formats these routes follow. TRL chooses its requests by it.


def vllm_config(client: Client, model: str, settings: ServerSettings) -> Json:
    raw = LOGPROBS_MODES[settings.logprobs_mode] == "raw"
    return {
        "model_config": {
            "model": model,
            "served_model_name": model,
            "dtype": str(client.facts.dtype),
            "quantization": client.facts.quantization,
            "max_model_len": client.limits.max_length,
            "max_logprobs": settings.max_logprobs,
            "logprobs_mode": "raw_logprobs" if raw else "processed_logprobs",
            "return_sampling_mask": settings.return_sampling_mask,
            "enable_return_routed_experts": settings.enable_return_routed_experts,
        },
        "cache_config": {"cache_dtype": client.facts.kv_dtype},
        "lora_config": {"max_lora_rank": MAX_LORA_RANK, "max_loras": MAX_LORAS},
        "parallel_config": {
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
            "data_parallel_size": len(client.workers),
            "world_size": 1,
        },
        "weight_transfer_config": None,
    }
