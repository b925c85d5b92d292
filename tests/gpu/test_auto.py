"""`backend="auto"` on a GPU. Without one, the interpreter stands in for it."""

from dataclasses import replace

import pytest
from classifiers import assert_close, judge, rewards_under
from families import saved
from tiny import assert_exact, prompt_of, runner_of, save_tiny

from kvfork import SamplingParams
from kvfork.backends import choice
from kvfork.backends.triton import backend
from kvfork.backends.triton.backend import TritonBackend
from kvfork.loading import loader, trial


@pytest.fixture
def auto(make_llm, device, monkeypatch, short_spans):
    monkeypatch.setattr(trial, "LONG_PROMPT_TOKENS", 53)
    if device.type == "cpu":
        monkeypatch.setattr(choice, "instruction_sets", list)
        graphs = lambda: choice.choose_platform("cpu", "triton-graphs")  # noqa: E731
        monkeypatch.setattr(loader, "faster_than", lambda *_: graphs)

    def run(model):
        llm = make_llm(model, backend="auto", device=device)
        assert_exact(model, llm.generate([prompt_of(5)], SamplingParams(max_tokens=2))[0])
        return llm.backend, runner_of(llm).backend.arithmetic.endswith("one_tile=True")

    return run


@pytest.mark.parametrize("name", ["lfm2", "adapter"])
def test_kernels_that_pass_are_taken(auto, name, tmp_path, caplog):
    model = save_tiny(tmp_path, "olmo") if name == "adapter" else saved(name)
    assert auto(model) == ("triton-graphs", False)
    assert "did not pass" not in caplog.text


@pytest.mark.grid(0)
@pytest.mark.usefixtures("auto")
def test_a_model_that_has_no_head_for_tokens_is_tried_too(make_llm, device, caplog):
    model, folder = judge()
    llm = make_llm(folder, backend="auto", device=device)
    assert_close(llm.rewards([[5, 6]]), rewards_under(model, [[5, 6]]))
    assert llm.backend == "triton-graphs"
    assert "did not pass" not in caplog.text


@pytest.fixture
def shallow(tmp_path):
    return save_tiny(tmp_path, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda out: out * 0.9, "their logprobs are"), (int, "Python scalars")]
)
def test_others_are_not_and_it_says_why(auto, shallow, monkeypatch, caplog, fault, reason):
    attend = TritonBackend.rotate_and_attend
    monkeypatch.setattr(TritonBackend, "rotate_and_attend", lambda *args: fault(attend(*args)))
    assert auto(shallow) == ("torch", False)
    assert reason in caplog.text


def test_tiles_whose_bits_differ_give_way_to_one_tile(auto, shallow, monkeypatch, caplog):
    choose = backend.choose_tiles

    def unlike(*arguments):
        wide, narrow = choose(*arguments)
        return replace(wide, keys=32), narrow

    monkeypatch.setattr(backend, "choose_tiles", unlike)
    monkeypatch.setattr(trial, "LONG_PROMPT_TOKENS", 37)
    assert auto(shallow) == ("triton-graphs", True)
    assert "in one tile" in caplog.text
    assert "decoded or prefilled" in caplog.text
