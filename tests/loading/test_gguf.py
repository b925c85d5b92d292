"""GGUF files that run: against transformers, and against the `gguf` package's dequantiser."""

import json
import shutil

import pytest
import torch
from checkpoints import assert_runs_as
from gguf_cases import GGUF_CASES
from gguf_files import converted, live
from packed_matrices import SCALES
from tiny import prompt_of

from kvfork import LLM, SamplingParams, plan
from kvfork.frontends.cli import main

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def logprobs(llm):
    tokens = prompt_of(40)
    with llm.branch(tokens[:1]) as root:
        return torch.tensor(llm.logprobs(root, [tokens[1:]])[0])


def assert_runs_as_its_floats(make_llm, file, folder):
    expected = logprobs(make_llm(file.floats().write(folder / "floats.gguf")))
    path = file.write(folder / "model.gguf")
    assert torch.equal(logprobs(make_llm(path, dtype="float32")), expected)
    # Products of quantised weights round their inputs to 8 bits, which may change an expert.
    for backend in "native", "torch":
        found = logprobs(make_llm(path, backend=backend))
        assert (found - expected).abs().median() < 0.05 * expected.std()


@pytest.mark.parametrize("name", GGUF_CASES)
def test_each_family_matches_transformers(make_llm, backend, name, tmp_path):
    llm = make_llm(converted(name).write(tmp_path / "model.gguf"), backend=backend)
    assert llm.implementation == "tuned"
    assert_runs_as(llm, live(name))


@pytest.mark.parametrize("kind", [*SCALES, "F16", "BF16"])
def test_each_type_runs_as_its_dequantised_weights(make_llm, kind, tmp_path):
    assert_runs_as_its_floats(make_llm, converted(**WIDE).retype(lambda _: kind), tmp_path)


@pytest.mark.parametrize("name", ["biased", "phi3", "qwen3_5_moe", "gemma4", "gpt_oss", "lfm2"])
def test_types_may_be_mixed(make_llm, name, tmp_path):
    kinds = iter(["Q8_0", "Q4_0", "F16", "Q5_1", "IQ4_NL", "F32", "MXFP4", "BF16", "Q5_0"] * 99)
    assert_runs_as_its_floats(make_llm, converted(name).retype(lambda _: next(kinds)), tmp_path)


def test_a_large_tensor_comes_in_pieces(make_llm, tmp_path, monkeypatch):
    path = converted("gpt_oss").retype(lambda _: "MXFP4").write(tmp_path / "model.gguf")
    whole = logprobs(make_llm(path))
    monkeypatch.setattr("kvfork.loading.gguf.source.PIECE_BYTES", 1000)
    assert torch.equal(logprobs(make_llm(path)), whole)


def test_joined_tensors_and_those_that_guess_further_tokens(make_llm, tmp_path):
    file = converted("biased").set(block_count=3, nextn_predict_layers=1)
    file.tensors["blk.2.nextn.enorm.weight"] = file.tensors["output_norm.weight"]
    for end in ("weight", "bias"):
        parts = [torch.tensor(file.tensors.pop(f"blk.1.attn_{one}.{end}")) for one in "qkv"]
        file.tensors[f"blk.1.attn_qkv.{end}"] = torch.cat(parts).numpy()
    assert_runs_as(make_llm(file.write(tmp_path / "model.gguf")), live("biased"))


def test_any_part_of_a_split_file_finds_the_others(make_llm, tmp_path):
    converted().write(tmp_path / "model.gguf", split_max_tensors=12, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    assert_runs_as(make_llm(first), live("llama3"))
    assert_runs_as(make_llm(third), live("llama3"))
    with pytest.raises(ValueError, match="part 2 of 3, so its name must end in -00002-of-00003"):
        LLM(shutil.copy(second, tmp_path / "alone.gguf"))
    second.unlink()
    with pytest.raises(ValueError, match=r"00002-of-00003\.gguf: there is no such file"):
        LLM(first)


def test_a_file_is_known_by_its_first_bytes_and_a_folder_names_its_files(make_llm, tmp_path):
    path = converted().write(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match=r"give its path\. There are model\.gguf"):
        LLM(tmp_path)
    with pytest.raises(ValueError, match="revision is for a hub id"):
        LLM(path, revision="main")
    assert_runs_as(make_llm(path.rename(tmp_path / "sha256-0123")), live("llama3"))


def test_only_floats_are_quantised_and_no_weights_are_replaced(make_llm, tiny_model, tmp_path):
    path = converted().write(tmp_path / "floats.gguf")
    live("llama3").save_pretrained(tmp_path / "saved")
    llm = make_llm(path, quantization="int8")
    gap = logprobs(llm) - logprobs(make_llm(tmp_path / "saved", quantization="int8"))
    assert gap.abs().mean() < 0.02  # Their frequencies differ in a last bit.
    with pytest.raises(ValueError, match="load_weights cannot replace the weights of a GGUF file"):
        llm.load_weights(live("llama3"))
    path = converted().retype(lambda _: "Q8_0").write(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match=r"quantization='int4' is for .* already Q8_0"):
        LLM(path, quantization="int4")


def test_the_commands_take_a_file(make_llm, tmp_path, capsys, monkeypatch):
    file = converted().retype(lambda _: "Q4_0")
    path = file.write(tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text('{"prompt": "abc"}\n')
    options = ["--model", "model.gguf", "--seed", "1", "--max-tokens", "5", "--num-blocks", "9"]
    assert not main(["batch", "in.jsonl", "out.jsonl", "--raw", "--temperature", "0", *options])
    row = json.loads((tmp_path / "out.jsonl").read_text())
    [result] = make_llm(path).generate("abc", SamplingParams(max_tokens=5, temperature=0))
    assert row["outputs"][0]["token_ids"] == result.outputs[0].token_ids
    assert row["job"]["model"] == str(path)

    planned = plan(model=path, prompt_length=9, output_length=9)
    assert planned["kv_bytes_per_token"] == 2 * 2 * 2 * 16 * 2
    stored = sum(data.nbytes for _, data in file.types.values())
    assert stored < planned["weight_bytes"] < 1.05 * stored


def test_a_files_sampling_defaults_are_read_as_they_were_meant(make_llm, tmp_path):
    file = converted()
    file.settings |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    defaults = make_llm(file.write(tmp_path / "a.gguf")).client.facts.sampling_defaults
    assert defaults == {"temperature": 0.6, "top_k": 20}
