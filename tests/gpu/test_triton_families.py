"""Each kind of cache on the Triton kernels, with no engine above them."""

import pytest
import torch
from decoder_cases import Tree

from kvfork.backends.choice import choose_platform


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5", "lfm2"])
def test_a_fork_tree_matches_transformers_in_a_poisoned_cache(device, name):
    tree = Tree(choose_platform(str(device), "triton-graphs"), name)
    tree.runner.backend.cache.fill_(torch.nan)
    assert tree.grow(long=9) < 1e-3
