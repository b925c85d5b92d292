"""Importance sampling, for an engine that computes less precisely than the trainer."""

import logging
from typing import Any, NamedTuple

_USUAL_MODE = "sequence_mask"  # Of `GRPOConfig`.


class Precision(NamedTuple):
    """An engine's arguments of these names."""

    dtype: object
    quantization: str | None
    kv_dtype: str | None

    @property
    def quantised(self) -> bool:
        return bool(self.quantization) or self.kv_dtype == "int8"

    def rounds(self, model: Any) -> bool:
        """Whether it holds less than the model's own weights."""
        name = str(self.dtype).removeprefix("torch.")
        if name not in ("bfloat16", "float16"):
            return self.quantised
        # A LoRA keeps its own precision.
        weights = (one for key, one in model.named_parameters() if "lora_" not in key)
        return self.quantised or any(str(one.dtype) != f"torch.{name}" for one in weights)


class _NoVllm:
    """What a trainer with a `rollout_func` calls of its vLLM. `rollout` does both itself."""

    def sync_weights(self) -> None:
        pass

    def sleep(self) -> None:
        pass


def correct(trainer: Any, precision: Precision) -> None:
    """TRL weighs its loss by the gap between the logprobs, and logs it, only under `use_vllm`."""
    if trainer.use_vllm or not trainer.vllm_importance_sampling_correction:
        return
    if not precision.rounds(trainer.model):
        return
    by_token = trainer.loss_type == "vespo"  # It takes no other mode.
    if trainer.vllm_importance_sampling_mode == _USUAL_MODE and (precision.quantised or by_token):
        # The product of a quantised model's ratios is near 0, so nothing would be learned.
        trainer.vllm_importance_sampling_mode = "token_truncate"
        logging.getLogger("kvfork").warning(
            "rollout corrects for its lower precision with "
            "vllm_importance_sampling_mode='token_truncate', in place of %r.", _USUAL_MODE,
        )  # fmt: skip
    if by_token and not trainer.vllm_importance_sampling_mode.startswith("token"):
        raise ValueError(
            "loss_type='vespo' needs a vllm_importance_sampling_mode of 'token_truncate' or "
            f"'token_mask', not {trainer.vllm_importance_sampling_mode!r}"
        )
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, _NoVllm(), -1


def reads_logprobs(trainer: Any) -> bool:
    corrects = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    return bool(corrects) or trainer.off_policy_mask_threshold is not None
