"""From each architecture's settings to the config.json of the family that runs it.

Where a file leaves something out, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kvfork.arguments.checks import integer
from kvfork.loading.gguf.header import Header
from kvfork.models.families.config import FULL, SLIDING

Values = dict[str, Any]
# Only images need the first two, and the last only picks a default for the others.
_HARMLESS = r"rope\.dimension_sections|n_deepstack_layers|rope\.scaling\.finetuned"
_ORIGINAL = "rope.scaling.original_context_length"
_WINDOW = "attention.sliding_window"


class _File:
    """The settings that mean the same in every architecture."""

    def __init__(self, header: Header) -> None:
        self.tensors = header.tensors
        self.settings = settings = header.settings(f"{header.architecture}.")
        self.blocks = settings.size("block_count")
        if self.blocks > len(self.tensors):
            raise ValueError(f"it claims {self.blocks} layers, and has {len(self.tensors)} tensors")
        guessing = settings.size("nextn_predict_layers", 0, 0)  # They guess further tokens.
        self.layers = integer("block_count", self.blocks - guessing, 1)
        self.hidden, self.context = map(settings.size, ("embedding_length", "context_length"))
        self.heads = self.one("attention.head_count")
        self.head_size = settings.size("attention.key_length", self.hidden // self.heads)
        settings.require("attention.value_length", self.head_size)
        settings.require("attention.causal", True)
        settings.require("pooling_type", 0)
        if "token_embd.weight" not in self.tensors:
            raise ValueError("it has no tensor token_embd.weight")
        self.vocab = self.tensors["token_embd.weight"].shape[0]
        settings.require("vocab_size", self.vocab)

    def config(self, model_type: str, **more: Any) -> Values:
        values = {
            "model_type": model_type,
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.settings.positive("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            **more,
        }
        if "num_key_value_heads" not in more:
            values["num_key_value_heads"] = self.one("attention.head_count_kv", self.heads)
        if "intermediate_size" not in more:
            values["intermediate_size"] = self.one("feed_forward_length")
        if "rope_parameters" not in more:
            values["rope_parameters"] = self.rope()
        return values

    def one(self, name: str, default: int | None = None) -> int:
        return self.same(name, self.settings.sizes(name, self.blocks, default))

    def same(self, name: str, sizes: list[int]) -> int:
        if len(set(sizes)) != 1 or not sizes[0]:
            raise ValueError(
                f"{self.settings.prefix}{name} must be one positive size in all layers"
            )
        return sizes[0]

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def biased(self) -> bool:
        return self.has("attn_q.bias", "attn_qkv.bias")

    def cap(self, name: str, default: float = 0.0) -> float | None:
        return self.settings.positive(name, default) if self.settings.get(name, default) else None

    def kinds(self, name: str, period: int, other: str = SLIDING) -> list[str]:
        """`name` marks the layers of the other kind, or gives the period of the full ones."""
        if isinstance(self.settings.get(name, period), list):
            marks = self.settings.items(name, bool, self.blocks)[: self.layers]
            return [other if mark else FULL for mark in marks]
        period = self.settings.size(name, period)
        return [other if (index + 1) % period else FULL for index in range(self.layers)]

    def windows(self, period: int, default: int = 0) -> Values:
        if not (window := self.settings.size(_WINDOW, default, 0)):
            return {"layer_types": [FULL] * self.layers}
        return {"sliding_window": window, "layer_types": self.kinds(f"{_WINDOW}_pattern", period)}

    def experts(self) -> Values:
        for name in ("expert_group_count", "expert_group_used_count"):
            self.settings.require(name, 1, 0)
        self.settings.require("expert_gating_func", 1)  # The softmax.
        return {
            "num_experts": self.settings.size("expert_count"),
            "num_experts_per_tok": self.settings.size("expert_used_count"),
            "moe_intermediate_size": self.one("expert_feed_forward_length"),
        }

    def factors(self, name: str) -> list[float]:
        """Of a tensor that slows each rotated pair."""
        tensor = self.tensors.get(name)
        if tensor and tensor.type == "F32" and len(tensor.shape) == 1 and tensor.nbytes < 1 << 16:
            values = tensor.read().view(np.float32).ravel()
            if ((values > 0) & np.isfinite(values)).all():
                return list(values.tolist())
        raise ValueError(f"it must have {name}, with a positive F32 for each rotated pair")

    def rope(self, theta: float = 1e4, *, partial: bool = False, truncate: bool = True) -> Values:
        settings, size = self.settings, self.head_size
        rope: Values = {"rope_theta": settings.positive("rope.freq_base", theta)}
        if partial:  # A little more, since the product is rounded down.
            turning = settings.size("rope.dimension_count", size)
            rope["partial_rotary_factor"] = min(turning + 0.01, max(turning, size)) / size
        else:
            settings.require("rope.dimension_count", size)
        kind = settings.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
        factor = self.cap("rope.scaling.factor") or self.cap("rope.scale_linear") or 1.0
        original = settings.size(_ORIGINAL, self.context, 2)
        if kind == "yarn":
            return rope | self._yarn(factor, original, truncate)
        if kind == "longrope" or "rope_factors_short.weight" in self.tensors:
            name, gain = (
                "rope_factors_short.weight",
                settings.positive("rope.scaling.attn_factor", 1.0),
            )
        elif "rope_freqs.weight" in self.tensors:
            name, gain, original = "rope_freqs.weight", 1.0, self.context
        elif kind == "linear" and factor != 1:
            return rope | {"rope_type": "linear", "factor": factor}
        else:
            return rope | {"rope_type": "default"}
        factors = [one * (factor if kind == "linear" else 1) for one in self.factors(name)]
        return rope | {
            "rope_type": "longrope", "short_factor": factors, "long_factor": factors,
            "attention_factor": gain, "factor": max(1.0, self.context / original),
            "original_max_position_embeddings": original,
        }  # fmt: skip

    def _yarn(self, factor: float, original: int, truncate: bool) -> Values:
        settings, name = self.settings, "rope.scaling.yarn_"
        if self.has("rope_freqs.weight", "rope_factors_short.weight"):
            raise ValueError("rope.scaling.type yarn is not supported with a tensor of factors")
        settings.require(f"{name}ext_factor", 1.0)
        rope = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "truncate": settings.typed(f"{name}truncate", bool, truncate),
            "beta_fast": settings.positive(f"{name}beta_fast", 32.0),
            "beta_slow": settings.positive(f"{name}beta_slow", 1.0),
            "attention_factor": self.cap(f"{name}attn_factor"),
        }
        weight = self.cap(f"{name}log_multiplier")
        return rope | ({"mscale": 1.0, "mscale_all_dim": weight} if weight else {})


def _llama(file: _File, model_type: str = "llama") -> Values:
    for name in ("expert_count", "expert_used_count"):
        file.settings.require(name, 0)
    return file.config(model_type, attention_bias=file.biased(), mlp_bias=file.has("ffn_up.bias"))


def _mistral3(file: _File) -> Values:
    if not (beta := file.cap("attention.temperature_scale")):
        return _llama(file)
    growth = {
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": file.settings.size(_ORIGINAL),
    }
    return file.config("ministral3", rope_parameters=file.rope() | growth)


def _smollm3(file: _File) -> Values:
    rotates = [kind != FULL for kind in file.kinds("attention.rope_pattern", 4)]
    return _llama(file, "smollm3") | {"no_rope_layers": list(map(int, rotates))}


def _qwen3(file: _File) -> Values:
    return file.config("qwen3", attention_bias=file.biased())


def _qwen3_moe(file: _File) -> Values:
    dense = [at for at in range(file.layers) if f"blk.{at}.ffn_gate_inp.weight" not in file.tensors]
    renormalise = file.settings.typed("expert_weights_norm", bool, True)
    more = {"model_type": "qwen3_moe", "mlp_only_layers": dense, "norm_topk_prob": renormalise}
    return _qwen3(file) | file.experts() | more


def _qwen3_5(file: _File, model_type: str = "qwen3_5_text", **more: Any) -> Values:
    size = file.settings.size
    period, heads = size("full_attention_interval", 4), size("ssm.time_step_rank")
    return file.config(
        model_type,
        attention_bias=file.biased(),
        rope_parameters=file.rope(partial=True),
        layer_types=file.kinds("attention.recurrent_layers", period, "linear_attention"),
        linear_conv_kernel_dim=size("ssm.conv_kernel"),
        linear_key_head_dim=size("ssm.state_size"),
        linear_num_key_heads=size("ssm.group_count"),
        linear_num_value_heads=heads,
        linear_value_head_dim=size("ssm.inner_size") // heads,
        **more,
    )


def _qwen3_5_moe(file: _File) -> Values:
    shared = file.settings.size("expert_shared_feed_forward_length")
    return _qwen3_5(
        file,
        "qwen3_5_moe_text",
        intermediate_size=file.one("feed_forward_length", shared),  # No layer has such an MLP.
        shared_expert_intermediate_size=shared,
        **file.experts(),
    )


def _phi3(file: _File) -> Values:
    return file.config(
        "phi3",
        rope_parameters=file.rope(partial=True),
        original_max_position_embeddings=file.settings.size(_ORIGINAL, file.context),
        sliding_window=file.settings.size(_WINDOW, 0, 0) or None,
    )


def _gemma(file: _File, model_type: str, largest: int, final_cap: float, **more: Any) -> Values:
    """No file says how scores are scaled. It is otherwise in the model of `largest` layers."""
    scalar = file.hidden // file.heads if file.layers == largest else file.head_size
    cap = file.cap("final_logit_softcapping", final_cap)
    return file.config(
        model_type, query_pre_attn_scalar=scalar, final_logit_softcapping=cap, **more
    )


def _gemma2(file: _File) -> Values:
    cap = file.cap("attn_logit_softcapping", 50.0)
    return _gemma(file, "gemma2", 46, 30.0, attn_logit_softcapping=cap, **file.windows(2, 4096))


def _gemma3(file: _File) -> Values:
    ropes = {FULL: file.rope(), SLIDING: _sliding_rope(file)}
    return _gemma(file, "gemma3_text", 62, 0.0, rope_parameters=ropes, **file.windows(6))


def _sliding_rope(file: _File) -> Values:
    return {"rope_type": "default", "rope_theta": file.settings.positive("rope.freq_base_swa", 1e4)}


def _gemma4(file: _File) -> Values:
    settings, windows = file.settings, file.windows(6)
    kinds, size = windows["layer_types"], settings.size("attention.key_length_swa")
    if kinds[-1] != FULL:
        raise ValueError(f"{_WINDOW}_pattern is not supported with a window in the last layer")
    settings.require("attention.value_length_swa", size)
    settings.require("rope.dimension_count_swa", size)
    settings.require("rope.dimension_count", file.head_size)
    factors = file.factors("rope_freqs.weight")
    turning = factors.count(1.0)
    if 2 * len(factors) != file.head_size or min(factors[turning:], default=1e30) < 1e20:
        raise ValueError("rope_freqs.weight must leave the first pairs alone, and stop the others")
    full = {
        "rope_type": "proportional",
        "rope_theta": settings.positive("rope.freq_base"),
        "partial_rotary_factor": min(1.0, (turning + 0.01) / len(factors)),
    }
    shared = settings.size("attention.shared_kv_layers", 0, 0)
    owners, inner = max(0, file.layers - shared), settings.sizes("feed_forward_length", file.blocks)
    wide = inner[-1] == 2 * inner[0]
    narrow = inner[:owners] + [one // (1 + wide) for one in inner[owners:]]
    kv_heads = settings.sizes("attention.head_count_kv", file.blocks)
    values = file.config(
        "gemma4_text",
        head_dim=size,
        num_key_value_heads=kv_heads[0],
        per_layer_config={
            at: {"head_dim": file.head_size if kind == FULL else size, "num_key_value_heads": heads}
            for at, (kind, heads) in enumerate(zip(kinds, kv_heads, strict=False))
        },
        intermediate_size=file.same("feed_forward_length", narrow),
        use_double_wide_mlp=wide,
        num_kv_shared_layers=shared,
        attention_k_eq_v=any(
            f"blk.{at}.attn_q.weight" in file.tensors and not file.has(f"blk.{at}.attn_v.weight")
            for at in range(owners)
        ),
        rope_parameters={FULL: full, SLIDING: _sliding_rope(file)},
        final_logit_softcapping=file.cap("final_logit_softcapping"),
        hidden_size_per_layer_input=settings.size("embedding_length_per_layer_input", low=0),
        vocab_size_per_layer_input=file.vocab,
        **windows,
    )
    if settings.size("expert_count", 0, 0):
        values |= file.experts() | {"enable_moe_block": True}
        values["top_k_experts"] = values.pop("num_experts_per_tok")
    return values


def _gpt_oss(file: _File) -> Values:
    experts = file.experts()
    file.settings.require("feed_forward_length", experts["moe_intermediate_size"])
    return file.config(
        "gpt_oss",
        attention_bias=file.biased(),
        intermediate_size=experts["moe_intermediate_size"],
        num_local_experts=experts["num_experts"],
        num_experts_per_tok=experts["num_experts_per_tok"],
        rope_parameters=file.rope(truncate=False),
        **file.windows(2),
    )


def _lfm2(file: _File) -> Values:
    kv_heads = file.settings.sizes("attention.head_count_kv", file.blocks)
    file.settings.require(_WINDOW, 0)
    values = file.config(
        "lfm2",
        num_key_value_heads=file.same("attention.head_count_kv", list(filter(None, kv_heads))),
        layer_types=[FULL if heads else "conv" for heads in kv_heads],
        conv_L_cache=file.settings.size("shortconv.l_cache"),
        conv_bias=file.has("shortconv.in_proj.bias"),
        block_auto_adjust_ff_dim=False,
    )
    return values | {"norm_eps": values["rms_norm_eps"]}


# By `general.architecture`. Mistral's older models are `llama` there.
ARCHITECTURES: Mapping[str, Callable[[_File], Values]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda file: file.config("qwen2"),
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": _qwen3,
    "smollm3": _smollm3,
}


def config_of(header: Header) -> Values:
    if not (convert := ARCHITECTURES.get(header.architecture)):
        raise ValueError(
            f"its architecture, {header.architecture[:80]!r}, is not supported in GGUF: use the "
            f"model's safetensors. kvfork reads {', '.join(ARCHITECTURES)}"
        )
    file = _File(header)
    values = convert(file)
    if (
        "rope.scaling.attn_factor" in file.settings
        and "rope_factors_short.weight" not in file.tensors
    ):
        file.settings.require("rope.scaling.attn_factor", 1.0)
    file.settings.check_all_read(_HARMLESS)
    return values
