"""Each backend's decoder on each family, with no engine above it."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from decoder_cases import Tree, spec_of_case
from families import BEYOND_LLAMA, CASES

from kvfork.backends.choice import choose_platform
from kvfork.backends.cpu.backend import instruction_sets
from kvfork.models.spec import Activation, NormSpec

BACKENDS = ["torch", *(f"native-{isa}" for isa in instruction_sets())]
TOLERANCE = 1e-3


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.grid(58)
def test_a_fork_tree_matches_transformers_in_a_poisoned_cache(backend, name):
    tree = Tree(choose_platform("cpu", backend, 1), name)
    tree.poison()
    assert tree.grow() < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "lfm2"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_16_bits_come_close(backend, name):
    tree = Tree(choose_platform("cpu", backend, 1), name, dtype=torch.float16)
    tree.poison()
    assert tree.grow(long=9) < 0.3


# What a field is when a model goes without it. Anything that may be None is dropped as that.
NEUTRAL = {
    "scale": 1.0, "embedding_scale": 1.0, "projection_scale": 1.0, "offset": 0.0, "alpha": 1.0,
    "limit": float("inf"), "renormalise": False, "logit_scale": 1.0,
}  # fmt: skip
NEEDED = {"head", "key", "reads", "layer_inputs", "part", "weight"}
# Scales that come just before a norm, which undoes them.
UNDONE = {
    "gemma4": [("layer_inputs", "projection_scale")],
    "gemma4_moe": [("layers", "experts", "renormalise")],
}


def omissions(part, path=()):
    """Copies of a part of a spec that each lack one thing, with the path to that thing."""
    if isinstance(part, tuple):
        for at, one in enumerate(part):
            for where, less in omissions(one, path):
                yield where, (*part[:at], less, *part[at + 1 :])
    elif is_dataclass(part):
        if isinstance(part, NormSpec) and part.weight:
            yield (*path, "weight"), replace(part, weight=None, offset=0.0)
        for field in fields(part):
            value, where = getattr(part, field.name), (*path, field.name)
            if "None" in str(field.type) and field.name not in NEEDED:
                dropped = None
            else:
                dropped = NEUTRAL.get(field.name, value)
            if isinstance(value, Activation):
                dropped = Activation("gelu" if value.kind == "silu" else "silu")
            if dropped != value:
                yield where, replace(part, **{field.name: dropped})
            for deeper, less in omissions(value, where):
                yield deeper, replace(part, **{field.name: less})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["biased", "mistral", "ministral3", *BEYOND_LLAMA])
@pytest.mark.grid(4)
def test_whatever_is_dropped_from_a_spec_shows(name):
    """Or the tests above would pass on a decoder that ignored it."""
    platform = choose_platform("cpu", "torch", 1)
    lesser = dict(reversed(list(omissions(spec_of_case(name)))))  # From the first layer with it.
    errors = {
        where: Tree(platform, name, spec).grow()
        for where, spec in lesser.items()
        if where not in UNDONE.get(name, ())
    }
    assert len(errors) > 4
    assert {where: error for where, error in errors.items() if not error > 3 * TOLERANCE} == {}
