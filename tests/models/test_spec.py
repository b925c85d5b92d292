from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import prompt_of, reference_logits, save_tiny
from transformers import AutoConfig

from kvfork.backends.base import CacheShape
from kvfork.backends.batch import Batch
from kvfork.backends.choice import choose_platform
from kvfork.models.families import FAMILIES, spec_of
from kvfork.models.spec import RotarySpec

SHAPE = CacheShape(2, 2, 12, 1, 16, torch.float32)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_names_the_tensors_that_transformers_saves(tmp_path, kind):
    spec = spec_of(AutoConfig.from_pretrained(save_tiny(tmp_path, kind)))
    saved = load_file(tmp_path / "model.safetensors")
    assert spec.shapes() == {name: tensor.shape for name, tensor in saved.items()}


def renamed(thing, names):
    if is_dataclass(thing):
        values = {field.name: getattr(thing, field.name) for field in fields(thing)}
        return type(thing)(**{name: renamed(value, names) for name, value in values.items()})
    if isinstance(thing, tuple):
        return tuple(renamed(one, names) for one in thing)
    return names.get(thing, thing)


def test_a_backend_reads_nothing_from_a_name(tmp_path, backend):
    model = save_tiny(tmp_path, "qwen3", head_dim=12, attention_bias=True)
    spec, tokens = spec_of(AutoConfig.from_pretrained(model)), prompt_of(9)
    names = {name: f"tensor {index}" for index, name in enumerate(spec.shapes())}
    runner = choose_platform("cpu", backend).open_tuned(renamed(spec, names), SHAPE)
    saved = load_file(tmp_path / "model.safetensors")
    runner.model.load((names[name], tensor) for name, tensor in saved.items())
    runner.run([], Batch(np.int32(tokens), np.int32([(0, 9, 1)]), np.int32([0])), [])
    expected = reference_logits(model, tokens, [0])
    torch.testing.assert_close(torch.stack(runner.logits([0])), expected, atol=1e-3, rtol=0)


def test_what_a_backend_cannot_vary_by_layer_is_refused(tiny_model, backend):
    spec = spec_of(AutoConfig.from_pretrained(tiny_model))
    first, last = spec.layers
    last = replace(last, attention=replace(last.attention, rotary=RotarySpec((0.5,) * 6)))
    with pytest.raises(ValueError, match="differ in their rotation"):
        choose_platform("cpu", backend).open_tuned(replace(spec, layers=(first, last)), SHAPE)
