"""Writes the models of `gguf_cases` as GGUF files, laid out as llama.cpp's converter has them.

scripts/check_gguf.py checks kvfork against that converter itself.
"""

import json
import re
import zlib
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf_cases import GGUF_CASES
from packed_matrices import SCALES
from tiny import BOS, EOS, SIZES, TEMPLATE, randomise, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

_SETTINGS = {
    "num_hidden_layers": "block_count", "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length", "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count", "head_dim": "attention.key_length",
    "num_key_value_heads": "attention.head_count_kv", "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache",
    "norm_eps": "attention.layer_norm_rms_epsilon", "num_experts": "expert_count",
    "num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count", "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping", "linear_key_head_dim": "ssm.state_size",
    "final_logit_softcapping": "final_logit_softcapping", "linear_num_key_heads": "ssm.group_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel", "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}  # fmt: skip
_RENAMED = {
    r"dt_bias$": "dt_proj.bias", r"(sinks|layer_scalar|_proj)$": r"\1.weight", "_bias$": ".bias",
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}  # fmt: skip


@dataclass
class File:
    architecture: str
    settings: dict
    tensors: dict  # Of float32 arrays.
    types: dict = field(default_factory=dict)  # With the bytes, for those in another type.

    def set(self, **settings):
        """Of the architecture. `__` stands for a dot."""
        for name, value in settings.items():
            self.settings[f"{self.architecture}.{name.replace('__', '.')}"] = value
        return self

    def retype(self, choose):
        """Gives each matrix the type `choose(name)`, with random blocks if it is quantised.

        `tensors` then has what the `gguf` package's dequantiser makes of them.
        """
        for name, values in self.tensors.items():
            if values.ndim < 2 or re.search(r"conv(1d)?\.weight|bias|gate_inp", name):
                continue
            if (kind := choose(name)) in SCALES:
                data = _random_blocks(name, values.shape, kind)
            else:
                data = gguf.quantize(values, Type[kind])
            self.types[name] = Type[kind], data
            self.tensors[name] = gguf.dequantize(data, Type[kind])
        return self

    def floats(self):
        return File(self.architecture, self.settings, self.tensors)

    def write(self, path, **splitting):
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for name, value in self.settings.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
        for name, values in self.tensors.items():
            kind, data = self.types.get(name, (None, values))
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _random_blocks(name, shape, kind):
    """The package quantises to only some types, and random bits try every field."""
    (values, size), rng = gguf.GGML_QUANT_SIZES[Type[kind]], np.random.default_rng(_seed(name))
    blocks = rng.integers(256, size=(np.prod(shape) // values, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(120, 123, len(blocks))
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1))
    for _ in range(2):  # The second time, weights have the usual size.
        for sign, at in zip(
            (1, 1.5 if kind == "Q2_K" else 7.5 if "_K" in kind else -7.5),
            SCALES[kind],
            strict=False,
        ):
            blocks[:, at : at + 2] = (sign * scales).astype(np.float16).view(np.uint8)
        scales *= shape[-1] ** -0.5 / gguf.dequantize(blocks, Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)


def _seed(name):
    return zlib.crc32(name.encode())


@cache
def live(name, **more):
    """Tests must not change it."""
    kind, _, settings = deepcopy(GGUF_CASES[name])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SIZES | settings | more),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    randomise(model)
    return model.eval()


def converted(name="llama3", **more):
    model, (_, architecture, given) = live(name, **more), GGUF_CASES[name]
    config = model.config.to_dict() | {"head_dim": (given | more)["head_dim"]}
    file = File(architecture, vocabulary(), dict(_tensors(model, architecture, config)))
    file.set(**{new: config[old] for old, new in _SETTINGS.items() if config.get(old) is not None})
    _add_rope(file, model, config)
    kinds = config.get("layer_types")
    if architecture.startswith("qwen35"):
        size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        file.set(ssm__inner_size=size, full_attention_interval=2)
    elif architecture == "gpt-oss":
        file.set(expert_feed_forward_length=config["intermediate_size"])
    elif architecture == "lfm2":
        file.set(
            attention__head_count_kv=[0 if kind == "conv" else 2 for kind in kinds],
            feed_forward_length=len(file.tensors["blk.0.ffn_up.weight"]),
        )
    elif architecture == "gemma4":
        slides, layers = [kind == "sliding_attention" for kind in kinds], model.model.layers
        file.set(
            attention__sliding_window_pattern=slides,
            attention__key_length=given["global_head_dim"],
            attention__key_length_swa=given["head_dim"],
            attention__head_count_kv=[4 // one.self_attn.num_key_value_groups for one in layers],
            feed_forward_length=[one.mlp.up_proj.out_features for one in layers],
        )
    return file


def vocabulary():
    bpe = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    values = {
        "model": "gpt2", "pre": "gpt-2", "tokens": sorted(bpe["vocab"], key=bpe["vocab"].get),
        "token_type": [3] * 3 + [1] * (len(bpe["vocab"]) - 3), "add_bos_token": True,
        "merges": list(map(" ".join, bpe["merges"])), "bos_token_id": BOS, "eos_token_id": EOS,
    }  # fmt: skip
    found = {f"tokenizer.ggml.{name}": value for name, value in values.items()}
    return found | {"tokenizer.chat_template": TEMPLATE}


def _add_rope(file, model, config):
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    kind, size = rope["rope_type"], config["head_dim"]
    file.set(rope__freq_base=float(rope["rope_theta"]))
    if "sliding_attention" in ropes:
        file.set(rope__freq_base_swa=ropes["sliding_attention"]["rope_theta"])
    if kind == "proportional":
        file.tensors["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    elif "partial_rotary_factor" in rope:
        file.set(rope__dimension_count=int(size * rope["partial_rotary_factor"]))
    if kind in ("linear", "yarn"):
        file.set(rope__scaling__type=kind, rope__scaling__factor=rope["factor"])
    if kind in ("yarn", "longrope"):
        file.set(rope__scaling__original_context_length=rope["original_max_position_embeddings"])
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        file.tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    if kind == "longrope":
        file.set(rope__scaling__attn_factor=model.model.rotary_emb.attention_scaling)
        for which in ("short", "long"):
            file.tensors[f"rope_factors_{which}.weight"] = np.float32(rope[f"{which}_factor"])
    if "llama_4_scaling_beta" in rope:
        file.set(
            attention__temperature_scale=rope["llama_4_scaling_beta"],
            rope__scaling__yarn_log_multiplier=rope["mscale_all_dim"],
        )


def _tensors(model, architecture, config):
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config["num_hidden_layers"])
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        for part, values in _changed(name, tensor, architecture, config):
            new = names.get_name(part, (".weight", ".bias")) or part
            yield new, values.contiguous().numpy()


def _changed(name, tensor, architecture, config):
    if architecture in ("llama", "mistral3", "smollm3") and re.search("[qk]_proj", name):
        tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe"):
        tensor = tensor + bool(re.search(r"(?<!linear_attn\.)norm\.weight", name))
    if "linear_attn" in name and "norm" not in name:
        tensor = _tiled(name, -tensor.exp() if "A_log" in name else tensor, config)
    if re.search(r"conv(1d)?\.weight|shared_expert_gate", name):
        tensor = tensor.squeeze()
    if architecture == "gpt-oss" and "experts" in name and tensor.ndim == 3:
        tensor = tensor.mT
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        halves = (tensor[:, ::2], tensor[:, 1::2]) if "oss" in architecture else tensor.chunk(2, 1)
        return zip((name.replace("gate_up", one) for one in ("gate", "up")), halves, strict=True)
    return [(name, tensor)]


def _tiled(name, tensor, config):
    """The first value head of each key head comes first, then the second of each."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    axis = int("out_proj" in name)
    order = torch.arange(tensor.shape[axis])
    order[first:] = order[first:].view(keys, heads // keys, -1).transpose(0, 1).flatten().clone()
    return tensor.index_select(axis, order)
