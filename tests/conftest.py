import gc

import pytest
from grids import left_out
from steps import Steps
from tiny import check_pool, runner_of, save_tiny

from kvfork import LLM
from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.runner import Runner

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Every test in these is slow. Elsewhere, slow tests are marked one by one.
SLOW = ("compat/test_trl.py", "gpu/", "native/", "transformers_interop/", "release/test_routes.py")


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of each grid")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")
    yield
    if not (config.option.all_cases or config.option.keyword):
        dropped = left_out(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of PyTorch, transformers and the tests.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports leaks.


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
def steps(make_llm, monkeypatch):
    """Sees every step of every engine, and can hold them or make them fail."""
    steps, launch = Steps(), Runner.launch

    def watched(self, step):
        steps.before(step.batch)
        return launch(self, step)

    monkeypatch.setattr(Runner, "launch", watched)
    yield steps
    steps.release()


@pytest.fixture
def near_workers(monkeypatch):
    """An LLM's workers are threads of this process."""
    from near_workers import start_near

    monkeypatch.setattr("kvfork.client.workers.start.start_on_ray", start_near)
    monkeypatch.setattr("kvfork.client.workers.link._FIRST_WAIT", 0.001)


@pytest.fixture
def make_llm(tiny_model):
    """Makes engines on the tiny model, and checks their pools when the test ends."""
    made = []

    def make(model=tiny_model, kind=LLM, overlap=False, **options):
        """With `overlap`, steps are launched ahead of their tokens, as they are on a GPU."""
        # A second thread would mostly spin, on a core that another worker needs.
        # Drafts are off, since under "auto" the steps depend on the clock.
        usual = {"backend": "native", "num_blocks": 2048, "threads": 1, "speculate": False}
        made.append(kind(model, **usual | options))
        if overlap:
            runner_of(made[-1]).overlaps = True
        return made[-1]

    yield make
    for llm in made:
        check_pool(llm)
        llm.close()


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny model with room for the markers of `formats.tokenizer_of`."""
    return save_tiny(tmp_path_factory.mktemp("chat"), vocab_size=336, max_position_embeddings=1024)
