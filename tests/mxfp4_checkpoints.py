"""A gpt-oss checkpoint in the form in which it is published."""

from copy import deepcopy

import torch
from checkpoints import configure, rewrite
from tiny import reference
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def save_mxfp4(folder):
    """Gives a saved model random experts in MXFP4. Returns it as transformers dequantises it."""
    model, generator = deepcopy(reference(str(folder))), torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
        return tensors

    rewrite(folder, pack)
    configure(folder, quantization_config={"quant_method": "mxfp4"})
    return model
