"""LoRAs on the linear layers of a transformers model, as hooks on kvfork's own copy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvfork.backends.torch.lora import AdaptedRows, AdapterStore, LowRanks
from kvfork.loading.weights.lora import head_of, matrix_shape


def adaptable_modules(model: PreTrainedModel) -> dict[str, tuple[nn.Module, tuple[int, int]]]:
    """By the name of its weight, with its outputs and inputs."""
    head = head_of(model)
    return {
        f"{name}.weight": (module, shape)
        for name, module in model.named_modules()
        if module is not head and (shape := matrix_shape(name, module))
    }


class HookedAdapters:
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> None:
        self.store = AdapterStore(dtype, device)
        self._products = {
            name: (module, self.store.product({name: outputs}, inputs))
            for name, (module, (outputs, inputs)) in adaptable_modules(model).items()
        }

    @contextmanager
    def applied_to(self, rows: AdaptedRows | None) -> Iterator[None]:
        with ExitStack() as stack:
            for name, (module, product) in self._products.items() if rows else ():
                if rows and product.by_slot:
                    hook = partial(_add, name, rows, product)
                    stack.enter_context(module.register_forward_hook(hook))
            yield


def _add(
    name: str, rows: AdaptedRows, product: LowRanks, _: object, inputs: tuple[Tensor], out: Tensor
) -> Tensor:
    x = inputs[0].reshape(-1, product.inputs)
    if len(x) != len(rows.slots):
        raise ValueError(f"{name} does not take each token once, so it cannot have a LoRA")
    return rows.add(out.reshape(len(x), -1), x, product).view(out.shape).to(out.dtype)
