"""`quantization` in each front end, and gpt-oss in MXFP4."""

import json
from copy import deepcopy

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from gguf_cases import GGUF_CASES
from mxfp4_checkpoints import save_mxfp4
from tiny import prompt_of, reference, save_tiny

from kvfork import LLM, SamplingParams, hf_generate, plan
from kvfork.frontends.cli import main

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def output(llm):
    return llm.generate([prompt_of(20)], GREEDY)[0].outputs[0]


@pytest.fixture
def gpt_oss(tmp_path):
    save_tiny(tmp_path, "gpt_oss", **deepcopy(GGUF_CASES["gpt_oss"][2]))
    return tmp_path, save_mxfp4(tmp_path)


def test_mxfp4_is_what_transformers_dequantises(make_llm, backend, gpt_oss, monkeypatch):
    folder, model = gpt_oss
    monkeypatch.setattr("kvfork.loading.weights.mapped.PIECE_BYTES", 13_000)
    assert_runs_as(make_llm(folder, backend=backend, dtype="float32"), model)


def test_mxfp4_runs_as_it_is_stored(make_llm, gpt_oss):
    folder, model = gpt_oss
    llm, tokens = make_llm(folder), prompt_of(40)
    found, expected = (
        torch.tensor(one.logprobs(one.branch(tokens[:1]), [tokens[1:]]))
        for one in (llm, make_llm(folder, dtype="float32"))
    )
    assert (found - expected).abs().median() < 0.05 * expected.std()
    with pytest.raises(ValueError, match="cannot replace the weights of a model in MXFP4"):
        llm.load_weights(model)
    with pytest.raises(ValueError, match="already MXFP4"):
        LLM(folder, quantization="int8")


def test_mxfp4_of_the_wrong_shape_and_other_formats_are_named(gpt_oss):
    folder, name = gpt_oss[0], "model.layers.1.mlp.experts.down_proj_scales"
    rewrite(folder, lambda tensors: tensors | {name: tensors[name][:, 1:]})
    with pytest.raises(ValueError, match=rf"{name} is torch.uint8 of shape \(5, 63, 3\)"):
        LLM(folder)
    configure(folder, quantization_config={"quant_method": "hqq"})
    with pytest.raises(ValueError, match=r"\(hqq\) is not supported: .* or a GGUF file"):
        LLM(folder)


def test_other_values_and_the_adapter_are_refused(tiny_model, tmp_path):
    with pytest.raises(
        ValueError, match="quantization must be None or one of int8, int4, fp8, not 'awq'"
    ):
        LLM(tiny_model, quantization="awq")
    save_tiny(tmp_path, "olmo")
    with pytest.raises(
        ValueError, match=r"quantization .* olmo model runs in the transformers fallback"
    ):
        LLM(tmp_path, quantization="int8")
    with pytest.raises(ValueError, match="quantization is for a native family"):
        plan(model=tmp_path, quantization="int8", prompt_length=1, output_length=1)


def test_new_weights_are_quantised_too(make_llm, tiny_model):
    changed = deepcopy(reference(tiny_model))
    changed.model.layers[0].mlp.up_proj.weight.data.neg_()
    llm = make_llm(quantization="int4")
    before = output(llm)
    llm.load_weights(changed)
    assert (
        output(llm)
        == output(make_llm(changed, tokenizer=tiny_model, quantization="int4"))
        != before
    )


def test_the_drop_in_takes_it(make_llm, tiny_model):
    rows = reference(tiny_model).generate(
        torch.tensor([prompt_of(20)]), custom_generate=hf_generate, quantization="int4",
        max_new_tokens=12, do_sample=False, eos_token_id=None,
    )  # fmt: skip
    assert rows[0, 20:].tolist() == output(make_llm(quantization="int4")).token_ids


def test_a_batch_job_does_not_resume_at_another_precision(tiny_model, tmp_path, capsys):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "abc"}\n')
    command = ["batch", str(source), str(target), "--model", tiny_model, "--max-tokens", "2"]
    assert not main([*command, "--quantization", "int8"])
    assert json.loads(target.read_text())["job"]["quantization"] == "int8"
    assert main(command)
    assert "quantization" in capsys.readouterr().err


def test_the_planner_sizes_the_weights(tmp_path):
    def size(model_type="llama", quantization=None, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
        found = plan(model=tmp_path, quantization=quantization, prompt_length=1, output_length=1)
        return found["weight_bytes"]

    values = 6_738_415_616  # The defaults are those of Llama 2 7B.
    assert size() == 2 * values
    assert 8 < 8 * size(quantization="int8") / values <= 8.5
    assert 4 < 8 * size(quantization="int4") / values < 5
    assert 64e9 < size("gpt_oss", quantization_config={"quant_method": "mxfp4"}) < 66e9
    assert size(quantization_config={"quant_method": "hqq"}) is None
