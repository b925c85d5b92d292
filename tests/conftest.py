import pytest
from tiny import save_tiny

from kvfork import LLM
from kvfork.backends.cpu.backend import instruction_sets

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random Llama and a byte-level tokenizer: vocabulary 320, context 512."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol():
    return SMOL


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture
def make_llm(tiny_model):
    """Makes engines on the tiny model, and checks their pools when the test ends."""
    made = []

    def make(model=tiny_model, **options):
        made.append(LLM(model, **{"backend": "native", "num_blocks": 2048, **options}))
        return made[-1]

    yield make
    for llm in made:
        with llm._engine.turn():
            llm._engine.scheduler.check()
        llm.close()
