"""Each kind of cache and some families on the Triton kernels, with no engine above them."""

from dataclasses import replace

import pytest
import torch
from decoder_cases import Line, Tree, pieces_of, spec_of_case
from families import RECOMBINED

from kvfork.backends.choice import choose_platform


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5", "lfm2"])
def test_a_fork_tree_matches_transformers_in_a_poisoned_cache(device, name):
    tree = Tree(choose_platform(str(device), "triton-graphs"), name)
    tree.runner.backend.cache.fill_(torch.nan)
    assert tree.grow(long=9) < 1e-3


def after_a_prompt(platform, name, spec=None):
    tree = Tree(platform, name, spec)
    tree.runner.model.load(pieces_of(name, tree.spec))
    tree.step((Line(), 13))
    return tree


@pytest.mark.parametrize("name", RECOMBINED)
def test_a_prompt_matches_transformers(device, name):
    """The other families have more done to them in `test_equal_bits.py`."""
    assert after_a_prompt(choose_platform(str(device), "triton"), name).errors[0] < 1e-3


@pytest.mark.parametrize(
    ("renormalise", "changes"),
    [(True, {"epsilon": 0.7}), (False, {"bias": None, "groups": (6, 2)})],
)
def test_the_backends_agree_on_other_sigmoid_routers(device, renormalise, changes):
    """No family's epsilon is large enough to show against transformers."""
    spec, logits = spec_of_case("glm4_moe"), []
    *others, last = spec.layers
    sigmoid = replace(last.experts.sigmoid, **changes)
    last = replace(last, experts=replace(last.experts, renormalise=renormalise, sigmoid=sigmoid))
    for where, backend in ("cpu", "torch"), ("cpu", "native"), (str(device), "triton"):
        platform = choose_platform(where, backend, 1)
        tree = after_a_prompt(platform, "glm4_moe", replace(spec, layers=(*others, last)))
        assert tree.errors[0] > 0.01
        logits.append(torch.stack(tree.read["logits"]).cpu())
    for found in logits[1:]:
        torch.testing.assert_close(found, logits[0], atol=1e-3, rtol=0)
