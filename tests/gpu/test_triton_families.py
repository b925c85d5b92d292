"""Each family on the Triton kernels, with no engine above them."""

import pytest
import torch
from decoder_cases import Tree
from families import BEYOND_LLAMA

from kvfork.backends.choice import choose_platform


@pytest.mark.parametrize("name", ["ministral3", *BEYOND_LLAMA])
def test_a_fork_tree_matches_transformers_in_a_poisoned_cache(device, name):
    """Its last step replays from the graph's buffers, and the others launch kernel by kernel."""
    tree = Tree(choose_platform(str(device), "triton-graphs"), name)
    tree.runner.backend.cache.fill_(torch.nan)
    assert tree.grow(long=9) < 1e-3
