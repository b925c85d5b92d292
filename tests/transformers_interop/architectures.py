"""A tiny random model of any architecture, and its distance from kvfork. The sweep uses it too."""

import random

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from kvfork import SamplingParams

TOLERANCE, VOCAB, MOST_WEIGHTS = 1e-3, 320, 30_000_000
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_target_positions",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim",
    48: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dff "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim kv_lora_rank q_lora_rank kv_channels hidden_size_per_layer_input global_head_dim",
    12: "v_head_dim sliding_window sliding_window_size attention_chunk_size window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some configs need besides, to be consistent at these sizes.
EXTRAS = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def _shrink(config):
    """The settings that make a default config small, and those of its parts."""
    fields = config.to_dict()
    settings = {name: SIZES[name] for name in fields if name in SIZES}
    if "kv_lora_rank" in fields:  # Latent attention has a key for each head.
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    kinds = list(dict.fromkeys(fields.get("layer_types") or ()))
    if len(kinds) > 1:
        settings["layer_types"] = (kinds * 4)[:4]
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": part.model_type, **_shrink(part)}
    return settings


def build_tiny(kind, seed=0, **settings):
    config_class = CONFIG_MAPPING[kind]
    config = config_class(**_shrink(config_class()) | EXTRAS.get(kind, {}) | settings)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    if model_class.config_class is not config_class:
        config = config.get_text_config(decoder=True)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        if model_class(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("too large")
    torch.manual_seed(seed)
    model = model_class(config).eval()
    for parameter in model.parameters():  # Large enough that every weight matters.
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * 0.1
    return model


@torch.no_grad()
def own_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()


def logprob_error(model, tokens, logprobs):
    """How far the logprobs of the last of `tokens` are from the model's, on them alone."""
    expected = own_logits(model, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    return (expected[-len(logprobs) :] - torch.tensor(logprobs)).abs().max()


def fork_error(llm, model):
    """Forks twice in the middle of a block, beside another prompt, and runs past every window."""
    rng, params = random.Random(0), SamplingParams(max_tokens=6, seed=0, ignore_eos=True)
    roots = [llm.branch(rng.choices(range(3, VOCAB), k=length)) for length in (37, 5)]
    branches = roots
    for _ in range(2):
        branches = [child for branch in branches for child in branch.fork(2)]
        llm.extend(branches, params)
    errors = [logprob_error(model, b.token_ids, b.token_logprobs[-12:]) for b in branches]
    return float(torch.stack(errors).max())
