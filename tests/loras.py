"""PEFT models, and transformers as the oracle on them."""

import warnings

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def with_lora(folder, seed=0, size=0.05, dtype=torch.float32, **settings):
    """On every linear layer but the head, with B of about that size."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    linear = (name for name, one in base.named_modules() if isinstance(one, nn.Linear | Conv1D))
    if base.config.model_type in ("qwen3_moe", "qwen3_next", "glm4_moe"):
        # PEFT takes an MLP's names for the experts' too.
        linear = (name for name in linear if ".mlp." not in name)
    usual = {"r": 4, "target_modules": "|".join(name for name in linear if name != "lm_head")}
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, LoraConfig(**usual | settings)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    return model


@torch.no_grad()
def logprobs_under(model, tokens):
    """Of all but the first."""
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()
    return logits.log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()


def _ranked(router, _, result):
    """GLM's router gives its choices in no order."""
    logits, weights, chosen = result
    scores = (logits.sigmoid() + router.e_score_correction_bias).gather(1, chosen)
    order = scores.argsort(1, descending=True)
    return logits, weights.gather(1, order), chosen.gather(1, order)


@torch.no_grad()
def routes_under(model, tokens):
    """The experts that all but the last choose, the likeliest first. A dense layer has zeros."""
    chosen, hooks = {}, []
    layers = [one for one in model.modules() if type(one).__name__.endswith("DecoderLayer")]
    for at, layer in enumerate(layers):
        for name, module in layer.named_modules():
            if name.split(".")[-1] == "experts":
                note = lambda _, inputs, at=at: chosen.update({at: inputs[1]})  # noqa: E731
                hooks.append(module.register_forward_pre_hook(note))
            if hasattr(module, "e_score_correction_bias"):
                hooks.append(module.register_forward_hook(_ranked))
    model(input_ids=torch.tensor([tokens[:-1]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    none = torch.zeros_like(next(iter(chosen.values())))
    return torch.stack([chosen.get(at, none) for at in range(len(layers))], 1).tolist()
