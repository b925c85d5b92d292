import pytest


@pytest.fixture
def pair(make_llm, near_workers):
    """Makes one engine, as the oracle, and an LLM of workers with the same arguments."""

    def make(*model, workers=2, **options):
        return make_llm(*model, **options), make_llm(*model, data_parallel_size=workers, **options)

    return make
