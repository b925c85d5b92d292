"""The families that run in kvfork's own kernels. Each file turns a config into a spec.

Nothing here imports torch or transformers, since the planner sizes the same specs.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, Protocol

from kvfork.models.families import (
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    glm4_moe,
    gpt_oss,
    granite,
    lfm2,
    lfm2_moe,
    lfm3,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from kvfork.models.families.config import Config
from kvfork.models.spec import ModelSpec


class Family(Protocol):
    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """Every setting of its transformers config that bears on results, with its default."""

    def spec(self, config: Config) -> ModelSpec:
        """Raises a ValueError at a setting that the spec would not run exactly."""


# By `model_type`.
FAMILIES: Mapping[str, Family] = {
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "lfm2": lfm2,
    "lfm2_moe": lfm2_moe,
    "lfm3": lfm3,
    "llama": llama,
    "ministral3": ministral3,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmo3": olmo3,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl_text": qwen3_vl,
    "smollm3": smollm3,
}
# Models that see or hear: their usual text model, and whether they tie its head by default.
WRAPPERS: Mapping[str, tuple[str, bool]] = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "lfm2_vl": ("lfm2", True),
    "lfm3_vl": ("lfm3", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
}
_TEXT_PREFIX = "model.language_model."
_NOT_TEXT = (
    r"^(model\.)?(vision_tower|vision_embedder|visual|audio_tower|multi_modal_projector"
    r"|embed_vision|embed_audio)\."
)

# Settings that only training, tokenising or transformers' own plumbing reads.
HARMLESS = re.compile(
    r"transformers_version|architectures|return_dict|dtype|chunk_size_feed_forward|id2label"
    r"|label2id|problem_type|initializer_range|use_cache|pretraining_tp|router_aux_loss_coef"
    r"|output_(attentions|hidden_states|router_logits)|\w+_token_id|\w+_(dropout|pdrop)"
)


def spec_of(values: Mapping[str, Any]) -> ModelSpec | None:
    """From a config.json. None if its type has no family; a ValueError if it has odd settings."""
    kind, prefix = values.get("model_type"), "model."
    if wrapper := WRAPPERS.get(str(kind)):
        text, prefix = values.get("text_config"), _TEXT_PREFIX
        if not isinstance(text, Mapping):
            raise ValueError("it has no text_config")
        tied = values.get("tie_word_embeddings", wrapper[1]) or text.get("tie_word_embeddings")
        kind, values = text.get("model_type", wrapper[0]), {**text, "tie_word_embeddings": tied}
    if not (family := FAMILIES.get(str(kind))):
        return None
    try:
        spec = family.spec(Config(values, family.DEFAULTS, prefix))
    except KeyError as error:
        raise ValueError(f"its config lacks {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"its config has a value that makes no sense: {error}") from None
    return replace(spec, unused=(*spec.unused, _NOT_TEXT)) if wrapper else spec


def spec_of_loaded(config: Any) -> ModelSpec | None:
    """From transformers' config, which may have gained settings since its family was written."""
    text = config.text_config if config.model_type in WRAPPERS else config
    if family := FAMILIES.get(text.model_type):
        values = text.to_dict()
        for field in fields(text):
            known = field.name in family.DEFAULTS or HARMLESS.fullmatch(field.name)
            default = field.default_factory() if callable(field.default_factory) else field.default
            if not known and (default is MISSING or values.get(field.name, default) != default):
                raise ValueError(f"its config sets {field.name}, which kvfork does not know")
    return spec_of(config.to_dict())
