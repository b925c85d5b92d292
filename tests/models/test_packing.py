"""Fields against the `gguf` package's dequantiser, and kvfork's own quantisers."""

import gguf
import numpy as np
import pytest
import torch
from packed_matrices import random_blocks

from kvfork.models.formats import GGUF_FORMATS, format_of
from kvfork.models.packing.fields import dequantised, joined, split, table_of
from kvfork.models.packing.gguf_blocks import fields_of_blocks
from kvfork.models.packing.quantisers import quantise

ERRORS = {
    "int8": 0.008,
    "int5": 0.04,
    "int4": 0.08,
    "FP8-0-float32": 0.03,
    "FP8-128-bfloat16": 0.03,
}


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_blocks_keep_every_value_in_at_most_a_tenth_more_bytes(name):
    blocks, form = random_blocks(name, 5, 512, np.random.default_rng(0)), format_of(name)
    fields = fields_of_blocks(torch.from_numpy(blocks), name)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    assert np.array_equal(dequantised(fields, form, 512, table_of(form)), expected)
    assert joined(fields).shape[1] == sum(one.bytes(512) for one in form.fields.values())
    assert joined(fields).numel() <= 1.1 * blocks.size
    assert 16 * form.native[0] + 2 * form.native[1] <= 1.1 * blocks.shape[1]


@pytest.mark.parametrize("inputs", [7, 256, 333])
@pytest.mark.parametrize(("name", "error"), ERRORS.items())
def test_floats_of_any_size_are_quantised_row_by_row(name, error, inputs):
    torch.manual_seed(0)
    sizes, form = torch.tensor([1e-20, 1e-4, 1, 1e20]).repeat(16)[:, None], format_of(name)
    rows = torch.randn(64, inputs)
    odd = torch.tensor([0, 1, -1, torch.nan, torch.inf])[:, None].expand(-1, inputs)
    packed = joined(quantise(torch.cat([rows * sizes, odd]), form))
    found = dequantised(split(packed, form, inputs), form, inputs, None)
    assert (found[:64] / sizes - rows).square().mean().sqrt() < error
    torch.testing.assert_close(found[64:67], odd[:3], atol=0, rtol=0.01)
    assert found[67:].isnan().all()
    assert torch.equal(joined(quantise(rows[2:3], form)), packed[2:3])
