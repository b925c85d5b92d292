"""Random matrices in each quantised format."""

import numpy as np
import torch

from kvfork.models.formats import GGUF_FORMATS, format_of
from kvfork.models.packing.fields import dtype_of
from kvfork.models.packing.gguf_blocks import fields_of_blocks

# Where a GGUF type's block has its float16 scales, if not only at its start.
_SCALES = {
    "Q4_1": [0, 2], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2],
    "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": [],
}  # fmt: skip
SCALES = {name: _SCALES.get(name, [0]) for name in GGUF_FORMATS}


def random_blocks(name, rows, inputs, rng):
    values, size = format_of(name).block
    blocks = rng.integers(0, 256, (rows * inputs // values, size), np.uint8)
    for at in SCALES[name]:
        scales = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    if not SCALES[name]:
        blocks[:, 0] = rng.integers(120, 126, len(blocks))
    return blocks.reshape(rows, -1)


def random_fields(name, rows, inputs, seed=0):
    """Any codes that are finite, under scales of about a hundredth."""
    form, rng = format_of(name), np.random.default_rng(seed)
    if form.block:
        return fields_of_blocks(torch.from_numpy(random_blocks(name, rows, inputs, rng)), name)
    fields = {}
    for key, field in form.fields.items():
        if dtype_of(field) == torch.uint8:
            data = rng.integers(0, 256, (rows, field.bytes(inputs)), np.uint8)
            data -= (field.kind == "fp8") & (data % 128 == 127)
            data >>= 8 - form.codes.bits if key == "zeros" else 0
        else:
            data = rng.uniform(0.005, 0.02, (rows, field.count(inputs)))
        fields[key] = torch.from_numpy(data).to(dtype_of(field))
    return fields
