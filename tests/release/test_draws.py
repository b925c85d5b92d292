import pytest
from release.draws import DRAWS
from release.pinned import assert_keeps, each_pinned

from kvfork import LLM


@each_pinned("draws")
def test_a_seed_draws_the_same_on_every_instruction_set(release_model, isa, name, old):
    with LLM(release_model, backend=f"native-{isa}", num_blocks=256, threads=1) as llm:
        assert_keeps(DRAWS[name](llm), old)


@pytest.mark.parametrize(
    "options",
    [{"backend": "torch"}, {"num_blocks": 6}, {"max_batch_tokens": 7}],
    ids=["torch", "tight pool", "short steps"],
)
@each_pinned("draws")
def test_a_seed_draws_the_same_however_it_is_run(release_model, options, name, old):
    with LLM(release_model, **{"device": "cpu", "num_blocks": 256} | options) as llm:
        assert_keeps(DRAWS[name](llm), old)
