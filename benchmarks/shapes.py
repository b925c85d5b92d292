"""Each family's published sizes, as a checkpoint of random weights."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvfork.models.families import spec_of_loaded

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Shape:
    """A model that is too large keeps some layers, and that share of its vocabulary.

    Its head then takes as much of a step as it does in the whole model.
    """

    model_type: str
    layers: int
    kept: int
    vocab: int
    hidden: int
    heads: tuple[int, int]  # Of queries, and of keys and values.
    settings: dict = field(default_factory=dict)

    def config(self) -> PretrainedConfig:
        return AutoConfig.for_model(
            self.model_type,
            architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.model_type]],
            dtype="bfloat16",
            num_hidden_layers=self.kept,
            vocab_size=self.vocab * self.kept // self.layers,
            hidden_size=self.hidden,
            num_attention_heads=self.heads[0],
            num_key_value_heads=self.heads[1],
            **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, **self.settings},
        )


# Whatever is left out is the default of transformers' config.
SHAPES = {
    "gemma3-1b": Shape("gemma3_text", 26, 26, 262_144, 1152, (4, 1), {
        "intermediate_size": 6912, "head_dim": 256, "sliding_window": 512}),
    "qwen3.5-0.8b": Shape("qwen3_5_text", 24, 24, 248_320, 1024, (8, 2), {
        "intermediate_size": 3584, "head_dim": 256, "linear_num_value_heads": 16,
        "tie_word_embeddings": True}),
    "lfm2-350m": Shape("lfm2", 16, 16, 65_536, 1024, (16, 8), {
        "block_ff_dim": 6656, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "qwen3-0.6b": Shape("qwen3", 28, 28, 151_936, 1024, (16, 8), {
        "intermediate_size": 3072, "head_dim": 128, "tie_word_embeddings": True}),
    "gemma2-9b": Shape("gemma2", 42, 4, 256_000, 3584, (16, 8), {
        "intermediate_size": 14_336, "head_dim": 256}),
    "gemma4-e2b": Shape("gemma4_text", 35, 20, 262_144, 1536, (8, 1), {
        "intermediate_size": 6144, "layer_types": [*[SLIDING] * 4, FULL] * 4,
        "num_kv_shared_layers": 11, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": 262_144 * 20 // 35}),
    "smollm3-3b": Shape("smollm3", 36, 8, 128_256, 2048, (16, 4), {"intermediate_size": 11_008}),
    "phi3-mini": Shape("phi3", 32, 8, 32_064, 3072, (32, 32), {"intermediate_size": 8192}),
    "ministral3-8b": Shape("ministral3", 34, 4, 131_072, 4096, (32, 8), {
        "intermediate_size": 14_336}),
    "qwen3-30b-a3b": Shape("qwen3_moe", 48, 4, 151_936, 2048, (32, 4), {
        "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True}),
    "gpt-oss-20b": Shape("gpt_oss", 24, 4, 201_088, 2880, (64, 8), {
        "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}),
    "gemma4-26b-a4b": Shape("gemma4_text", 30, 4, 262_144, 2816, (16, 8), {
        "intermediate_size": 2112, "layer_types": [*[SLIDING] * 3, FULL], "sliding_window": 1024,
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128,
        "top_k_experts": 8, "moe_intermediate_size": 704, "final_logit_softcapping": 30.0}),
    "qwen3.5-35b-a3b": Shape("qwen3_5_moe_text", 40, 4, 248_320, 2048, (16, 2), {
        "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}),
}  # fmt: skip


def save(config: PretrainedConfig, folder: Path) -> None:
    """Embeddings are large and logits flat, so that samples differ, and so do their experts."""
    spec = spec_of_loaded(config)
    torch.manual_seed(0)
    noise = torch.randn(16_777_213).bfloat16()  # A prime, so that no two rows are alike.
    files, taken = {}, 0
    for number, (name, (weight, *_)) in enumerate(spec.weights.items()):
        size = math.prod(weight.stored)
        if weight == spec.norm.weight:
            values = torch.full((size,), 1e-3 - spec.norm.offset)
        elif weight.matrix or name.endswith(("bias", "A_log")):
            spread = 1 / spec.embedding_scale if weight == spec.embedding.weight else 0.01
            values = (noise.roll(-taken) * spread).repeat(-(-size // len(noise)))[:size]
            taken += size
        else:
            values = torch.full((size,), 0.5)
        files[name] = f"model-{number}.safetensors"
        save_file({name: values.view(weight.stored)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.save_pretrained(folder)
