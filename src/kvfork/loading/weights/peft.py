"""Reading through PEFT's wrappers. Imported only once the user has imported PEFT."""

from copy import deepcopy
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from kvfork.loading.weights.checks import is_sharded, whole
from kvfork.loading.weights.lora import (
    CHECKPOINTED,
    NotLowRankError,
    check_low_rank,
    head_of,
    matrix_shape,
)
from kvfork.models.lora import MAX_LORA_RANK, Adapter, Factors


def base_model(model: Any) -> Any:
    if isinstance(model, PeftMixedModel):
        return model.base_model.model
    # While PEFT generates, it lends the base model this method, and calls that model.
    lent = getattr(model, "prepare_inputs_for_generation", None)
    wrapper = model if isinstance(model, PeftModel) else getattr(lent, "__self__", None)
    if not isinstance(wrapper, PeftModel):
        return model
    for config in (wrapper.peft_config[name] for name in wrapper.active_adapters):
        if config.is_prompt_learning:
            raise ValueError(f"{type(config).__name__} is not supported: it is not in the weights")
    return wrapper.get_base_model()


def look_through(module: Any) -> tuple[nn.Module, nn.Module | None]:
    """The plain module that `module` stands for, and the layer to merge into it, if any."""
    if isinstance(module, ModulesToSaveWrapper):
        if not replaces(module):
            return look_through(module.original_module)
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        return look_through(module.modules_to_save[active[0]])
    if isinstance(module, TrainableTokensWrapper):
        return look_through(module.token_adapter)
    if isinstance(module, BaseTunerLayer):
        layer: Any = module
        return layer.get_base_layer(), layer
    return module, None


def replaces(module: Any) -> bool:
    """Whether a trained copy stands for the module."""
    if not isinstance(module, ModulesToSaveWrapper) or module.disable_adapters:
        return False
    return any(name in module.modules_to_save for name in module.active_adapters)


def acts(layer: Any) -> bool:
    """Whether its forward pass differs from that of its base layer as that is now."""
    if isinstance(layer.base_layer, BaseTunerLayer) and acts(layer.base_layer):
        return True
    return bool(layer.merged) == layer.disable_adapters and bool(layer.merged or _active(layer))


def low_rank(name: str, layer: Any) -> Factors | None:
    """Of a layer that `acts`, unless it must be merged. Several adapters become one."""
    plain = isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
    if not plain or layer.merged or not matrix_shape(name, layer.base_layer):
        return None
    active = _active(layer)
    if any(one in layer.lora_variant or layer.lora_bias[one] for one in active):
        return None
    if sum(layer.r[one] for one in active) > MAX_LORA_RANK:
        return None
    parts = [
        Factors(
            whole(layer.lora_A[one].weight), whole(layer.lora_B[one].weight), layer.scaling[one]
        )
        for one in active
    ]
    if len(parts) == 1:
        return parts[0]
    scaled = [b.float() * scale for _, b, scale in parts]
    return Factors(torch.cat([a.float() for a, _, _ in parts]), torch.cat(scaled, 1))


def adapter_of(model: Any) -> Adapter:
    """All that PEFT has added to a transformers model, whose own weights are not looked at."""
    adapter, head, used = Adapter(), head_of(model), set[str]()
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer) and (module.merged or acts(module)):
            used.update(_active(module))
            if module is head or not (factors := low_rank(name, module)):
                for one in used:
                    check_low_rank(vars(model.peft_config[one]))
                raise NotLowRankError(f"the {'merged ' * module.merged}layer {name}")
            adapter[f"{name.replace(CHECKPOINTED, '')}.weight"] = factors
    if not adapter:
        raise ValueError("the model has no active LoRA")
    for one in used:
        check_low_rank(vars(model.peft_config[one]))
    return adapter


def _active(layer: Any) -> list[str]:
    """Those of the model's active adapters that this layer has."""
    names = layer.adapter_layer_names
    return [one for one in layer.active_adapters if any(one in getattr(layer, n) for n in names)]


@torch.no_grad()
def merge(layer: Any, name: str) -> Tensor:
    """A tensor of the layer as it acts now. PEFT merges in place, so this works on a copy."""
    if any(map(is_sharded, layer.parameters())):
        raise ValueError("a sharded adapter must be a plain LoRA, which needs no merging")
    copy = deepcopy(layer).float()
    try:
        for part in copy.modules():  # Adapters of several parameters of one module are nested.
            if isinstance(part, BaseTunerLayer):
                if part.merged and part.disable_adapters:
                    part.unmerge()
                elif not (part.merged or part.disable_adapters):
                    part.merge()
    except (NotImplementedError, RuntimeError, TypeError) as error:
        raise ValueError(f"the PEFT adapter cannot be merged into the weights: {error}") from error
    tensor: Tensor = copy.get_base_layer().state_dict()[name]
    return tensor
