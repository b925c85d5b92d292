"""Every Python snippet in the docs runs, on the real model where it names one."""

import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from gguf_files import converted
from snippets import PAGES, run_page, snippets
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from kvfork import LLM, SamplingParams

pytestmark = pytest.mark.slow

# What holds of the names that a page defines, for the pages that need nothing else.
OUTCOMES = {
    "README": lambda result, kids, **_: (len(result.outputs), len(kids)) == (8, 4),
    "adding-a-family": lambda spec, **_: callable(spec),
    "api": lambda result, **_: len({output.text for output in result.outputs}) == 8,
    "async": lambda printed, **_: printed.count(" Also,") >= 8 * 3,
    "branches": lambda kids, result, **_: kids[0].text.endswith("Wait,") and result.outputs[0].text,
    "planner": lambda printed, **_: 0 < int(printed) <= 6 + 3 * 3,
    "search": lambda vote, results, **_: vote.counts and len(results[0].outputs) == 4,
    "structured-output": lambda kids, **_: all(
        re.fullmatch(r"A date: 19\d\d-\d\d-\d\d.*", kid.text) for kid in kids
    ),
    "tools": lambda messages, **_: messages[-1]["content"] == "rain",
    "vllm": lambda request, **_: len(request.outputs) == 4,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_page_is_left_out():
    others = {"gpu", "migrating", "precision", "training", "server"}  # The last is in tests/server.
    assert set(filter(snippets, PAGES)) == set(OUTCOMES) | others


@pytest.mark.parametrize("page", OUTCOMES)
def test_a_page(page, capsys):
    names = run_page(page)
    assert OUTCOMES[page](**names, printed=capsys.readouterr().out)


def test_gpu(capsys):
    run_page("gpu", {} if torch.cuda.is_available() else {'"cuda"': '"cpu"'})
    assert capsys.readouterr().out.startswith(("triton", "native"))


def test_migrating(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    inputs = tiny_tokenizer()("abc", return_tensors="pt", return_token_type_ids=False)
    assert len(run_page("migrating", model=model, inputs=inputs)["tokens"]) == 8


def test_precision():
    Path("models").mkdir()
    converted().write("models/smollm2-1.7b-instruct-q4_k_m.gguf")
    names = run_page("precision", {"1.7B": "135M"})
    for llm in names["small"], names["from_file"], names["long"]:
        [result] = llm.generate([[5, 6]], SamplingParams(max_tokens=3, ignore_eos=True))
        assert len(result.outputs[0].token_ids) == 3


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_training(tiny_model):
    names = run_page(
        "training",
        LLM=LLM,
        SamplingParams=SamplingParams,
        GRPOTrainer=GRPOTrainer,
        model=AutoModelForCausalLM.from_pretrained(tiny_model),
        tokenizer=tiny_tokenizer(),
        batches=[["a"], ["b", "c"]],
        reward=lambda completions, **_: [0.0] * len(completions),
        config=GRPOConfig("out", bf16=False, use_cpu=True, report_to="none"),
        dataset=Dataset.from_dict({"prompt": ["a"]}),
    )
    assert [len(result.outputs) for result in names["results"]] == [8, 8]
    assert names["trainer"].rollout_func is names["rollout"]
