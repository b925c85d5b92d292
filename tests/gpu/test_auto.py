"""`backend="auto"` on a GPU. Without one, the interpreter stands in for it."""

import pytest
from families import saved
from tiny import assert_exact, prompt_of, save_tiny

from kvfork import SamplingParams
from kvfork.backends import choice
from kvfork.backends.triton.backend import TritonBackend
from kvfork.loading import loader


@pytest.fixture
def auto(make_llm, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(choice, "instruction_sets", list)
        graphs = lambda: choice.choose_platform("cpu", "triton-graphs")  # noqa: E731
        monkeypatch.setattr(loader, "faster_than", lambda *_: graphs)

    def run(model):
        llm = make_llm(model, backend="auto", device=device)
        assert_exact(model, llm.generate([prompt_of(5)], SamplingParams(max_tokens=2))[0])
        return llm.backend

    return run


@pytest.mark.parametrize("name", ["llama2", "lfm2", "adapter"])
def test_kernels_that_pass_are_taken(auto, name, tmp_path, caplog):
    assert (
        auto(save_tiny(tmp_path, "olmo") if name == "adapter" else saved(name)) == "triton-graphs"
    )
    assert "did not pass" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda out: out * 0.9, "their logprobs are"), (int, "Python scalars")]
)
def test_others_are_not_and_it_says_why(auto, tiny_model, monkeypatch, caplog, fault, reason):
    attend = TritonBackend.attend
    monkeypatch.setattr(TritonBackend, "attend", lambda *args: fault(attend(*args)))
    assert auto(tiny_model) == "torch"
    assert reason in caplog.text
