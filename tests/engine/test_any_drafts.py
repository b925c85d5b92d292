"""Whatever is drafted, nothing changes but the steps."""

import asyncio

import pytest
from any_drafts import AnyDrafts
from families import CASES, saved
from mixed_work import mixed_work, without_memory
from tiny import check_pool

from kvfork import AsyncLLM


@pytest.mark.parametrize(
    ("name", "seed"),
    [*zip(CASES, range(len(CASES)), strict=True)]
    + [(name, seed) for name in ("llama2", "gemma3", "lfm2") for seed in range(200, 224)],
)
def test_no_output_delta_or_figure_of_memory_changes(make_llm, monkeypatch, name, seed):
    AnyDrafts(monkeypatch, seed)
    options = {"block_size": [1, 4, 16][seed % 3], "merge": seed % 2 == 0}
    options |= {"kv_dtype": "int8"} if seed % 5 == 0 else {}

    def run(cancelling=False, **more):
        llm = make_llm(saved(name), AsyncLLM, **options, **more)
        work = asyncio.run(asyncio.wait_for(mixed_work(llm, seed, cancelling=cancelling), 60))
        check_pool(llm)
        return work, llm.stats()

    expected, _ = run()
    for overlap in False, True:
        work, stats = run(speculate=True, overlap=overlap)
        assert work == expected
        assert 50 < stats.tokens_accepted < stats.tokens_drafted
        assert stats.bytes_used == stats.states_used == 0
    tight = {"num_blocks": 80 // options["block_size"], "max_batch_tokens": 24}
    work, stats = run(cancelling=True, speculate=True, overlap=seed % 4 < 3, **tight)
    assert without_memory(work) == without_memory(expected)
    assert stats.preemptions > 0
    assert stats.tokens_accepted > 0
