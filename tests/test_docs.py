"""Every Python snippet in the docs runs, on the real model where it names one."""

import re
from inspect import signature
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from families import saved
from gguf_files import converted
from loras import with_lora
from snippets import PAGES, run_page, snippets
from tiny import reference, tiny_tokenizer
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from kvfork import LLM, AsyncLLM, SamplingParams, hf_generate
from kvfork.compat import vllm
from kvfork.models.families import ministral3, spec_of
from kvfork.models.families.config import Config

pytestmark = pytest.mark.slow

# What holds of the names that a page defines, for the pages that need nothing else.
OUTCOMES = {
    "README": lambda result, kids, **_: (len(result.outputs), len(kids)) == (8, 4),
    "api": lambda result, **_: len({output.text for output in result.outputs}) == 8,
    "async": lambda printed, **_: printed.count(" Also,") >= 8 * 3,
    "branches": lambda kids, result, results, **_: (
        kids[0].text.endswith("Wait,") and result.outputs[0].text and len(results[0].outputs) == 4
    ),
    "drafts": lambda stats, **_: stats.tokens_accepted > 5,
    "planner": lambda printed, **_: 0 < int(printed) <= 6 + 3 * 3,
    "structured-output": lambda kids, **_: all(
        re.fullmatch(r"A date: 19\d\d-\d\d-\d\d.*", kid.text) for kid in kids
    ),
    "tools": lambda messages, results, **_: (messages[-1]["content"], len(results)) == ("rain", 2),
    "votes": lambda vote, weighted, least, **_: vote.counts and weighted.counts.total() > least,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_page_is_left_out():
    others = {"contributing", "gpu", "migrating", "precision", "rewards", "training", "weights"}
    others |= {"agents", "server", "workers"}  # In tests/server and tests/workers.
    assert set(filter(snippets, PAGES)) == set(OUTCOMES) | others


@pytest.mark.parametrize("page", OUTCOMES)
def test_a_page(page, capsys):
    names = run_page(page)
    assert OUTCOMES[page](**names, printed=capsys.readouterr().out)


def test_gpu(capsys):
    run_page("gpu", {} if torch.cuda.is_available() else {'"cuda"': '"cpu"'})
    assert capsys.readouterr().out.startswith(("triton", "native"))


def test_rewards(tiny_model):
    tiny = {"LLM()": "LLM(tiny)", '"HuggingFaceTB/SmolLM2-135M-Instruct"': "tiny"}
    names = run_page("rewards", tiny, tiny=tiny_model)
    assert names["judge"].rewards(names["best"]) == names["judge"].rewards(names["kids"]).max()


def test_migrating(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    inputs = tiny_tokenizer()("abc", return_tensors="pt", return_token_type_ids=False)
    names = run_page("migrating", model=model, inputs=inputs)
    assert (len(names["request"].outputs), len(names["tokens"])) == (4, 8)


def test_the_family_that_is_shown_is_the_one_that_runs():
    names, values = run_page("contributing"), reference(saved("ministral3")).config.to_dict()
    assert names["DEFAULTS"] == ministral3.DEFAULTS
    assert names["spec"](Config(values, names["DEFAULTS"], "model.")) == spec_of(values)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page].read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
        assert anchor in anchors, link


def test_the_pages_list_every_call_and_argument():
    def names_on(page):
        return set(
            re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", PAGES[page].read_text("utf-8"))))
        )

    def arguments(function):
        return {
            n for n, one in signature(function).parameters.items() if one.kind != one.VAR_KEYWORD
        }

    assert {name for name in dir(AsyncLLM) if name[0] != "_"} <= names_on("async")
    assert arguments(LLM) | arguments(SamplingParams) <= names_on("api")
    own = {
        n for n, one in signature(hf_generate).parameters.items() if one.kind == one.KEYWORD_ONLY
    }
    assert own | arguments(vllm.LLM) | set(vllm.__all__) <= names_on("migrating")


def test_weights(make_llm, tiny_model):
    llm, model = make_llm(), with_lora(tiny_model)
    buckets = [[item] for item in reference(tiny_model).state_dict().items()]
    given = {"prompt": "abc", "params": SamplingParams(max_tokens=2), "adapter": model}
    names = run_page("weights", llm=llm, buckets=buckets, SamplingParams=SamplingParams, **given)
    assert [set(result.outputs[0].token_versions) for result in names["results"]] == [{1}, {1}]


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
