"""Reading through PEFT's wrappers. Imported only once the user has imported PEFT."""

from copy import deepcopy
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn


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
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        if module.disable_adapters or not active:
            return look_through(module.original_module)
        return look_through(module.modules_to_save[active[0]])
    if isinstance(module, TrainableTokensWrapper):
        return look_through(module.token_adapter)
    if isinstance(module, BaseTunerLayer):
        layer: Any = module
        return layer.get_base_layer(), layer
    return module, None


@torch.no_grad()
def merge(layer: Any, name: str) -> Tensor:
    """A tensor of the layer as it acts now. PEFT merges in place, so this works on a copy."""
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
