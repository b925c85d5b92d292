"""A classification head on the Triton kernels."""

import pytest
from classifiers import assert_close, judge, rewards_under
from tiny import prompt_of


@pytest.mark.grid(0)
@pytest.mark.parametrize("backend", ["triton", "triton-graphs"])
def test_rewards_match_transformers(make_llm, device, backend):
    (model, folder), prompts = judge(), [[*prompt_of(5), token] for token in (3, 4)]
    llm = make_llm(folder, backend=backend, device=str(device), num_blocks=64)
    assert_close(llm.rewards(prompts), rewards_under(model, prompts))
