import json
import os

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from families import CASES, saved
from safetensors.torch import load_file, save_file
from tiny import assert_exact, reference, save_tiny

from kvfork import LLM, SamplingParams
from kvfork.loading.sources import open_source
from kvfork.loading.weights import mapped
from kvfork.models.families import spec_of_loaded

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            r"quantization_config \(hqq.*16 bits",
        ),
        ({"is_causal": False}, "is_causal"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(folder, settings, message):
    configure(folder, **settings)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_a_head_that_differs_is_not_tied(make_llm, folder):
    configure(folder, tie_word_embeddings=True)
    assert_exact(str(folder), make_llm(folder).generate("abc", SamplingParams(max_tokens=5))[0])


@pytest.mark.parametrize("name", CASES)
def test_the_pieces_make_up_the_tensors_that_transformers_loads(name, monkeypatch):
    monkeypatch.setattr(mapped, "PIECE_BYTES", 2000)
    monkeypatch.setattr(mapped, "MAPPED_BYTES", 5000)
    source, expected = open_source(saved(name)), reference(saved(name)).state_dict()
    weights, parts = source.for_spec(spec_of_loaded(source.config)), {}
    for key, tensor, first, outputs in weights.pieces:
        if outputs and outputs.start:  # An expert's second matrix.
            tensor = torch.cat([parts[key].pop(), tensor], 1)
        assert first == sum(map(len, parts.setdefault(key, [])))
        assert tensor.nbytes <= 2000 or len(tensor) == 1 or not weights.spec.weights[key][0].matrix
        parts[key].append(tensor)
    assert parts.keys() == expected.keys() - weights.spec.ties().keys()
    assert all(torch.equal(torch.cat(parts[key]), expected[key]) for key in parts)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")  # noqa: PTH110
def test_no_file_stays_mapped(make_llm, folder, backend):
    make_llm(folder, backend=backend)
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        assert str(folder) not in maps.read()


SAVED_OTHERWISE = {
    "no prefix": lambda t: {name.removeprefix("model."): one for name, one in t.items()},
    "a head too": lambda t: t | {HEAD: t[EMBEDDING]},
    "only a head": lambda t: {HEAD if name == EMBEDDING else name: one for name, one in t.items()},
    "frequencies": lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)},
}


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
@pytest.mark.parametrize("how", SAVED_OTHERWISE)
def test_tensors_saved_otherwise(make_llm, tmp_path, caplog, kind, how):
    folder = save_tiny(tmp_path, kind, tie_word_embeddings=True)
    rewrite(folder, SAVED_OTHERWISE[how])
    assert_runs_as(make_llm(folder), reference(folder))
    assert "left out" not in caplog.text


def test_further_tensors_are_left_out_with_a_warning(make_llm, folder, caplog):
    configure(folder, num_hidden_layers=1)
    rewrite(folder, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 48)})
    assert_runs_as(make_llm(folder), reference(str(folder)))
    assert "has 10 tensors that its config does not, such as model.layers.1" in caplog.text


def test_experts_saved_stacked_or_one_by_one(make_llm, tmp_path):
    model, one = reference(saved("qwen3_moe")), "model.layers.0.mlp.experts.6.up_proj.weight"
    model.save_pretrained(tmp_path, save_original_format=False)
    assert one not in load_file(tmp_path / "model.safetensors")
    assert_runs_as(make_llm(tmp_path), model)
    model.save_pretrained(tmp_path)
    assert_runs_as(make_llm(tmp_path), model)
    for change, message in [
        (lambda t: t | {one: t[one].to(torch.float8_e4m3fn)}, f"{one} is quantised"),
        (lambda t: t | {one: t[one][1:]}, f"{one} has shape"),
        (lambda t: {name: t[name] for name in t if name != one}, f"no tensor {one}"),
    ]:
        rewrite(tmp_path, change)
        with pytest.raises(ValueError, match=message):
            LLM(tmp_path)


def test_one_tensor_under_two_names_is_refused(folder):
    rewrite(folder, lambda tensors: tensors | {"norm.weight": torch.ones(48)})
    with pytest.raises(ValueError, match=r"norm\.weight are two names"):
        LLM(folder)


def test_a_config_may_name_the_file(make_llm, folder, tiny_model):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    configure(folder, transformers_weights="other.safetensors")
    assert_runs_as(make_llm(folder), reference(tiny_model))


@pytest.mark.parametrize("form", ["one file", "shards", "before PyTorch 1.6"])
def test_pytorchs_format(make_llm, folder, tiny_model, form):
    (folder / "model.safetensors").unlink()
    tensors = reference(tiny_model).state_dict()
    files = dict.fromkeys(tensors, "pytorch_model.bin")
    if form == "shards":
        files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        some = {name: tensors[name] for name in files if files[name] == file}
        torch.save(some, folder / file, _use_new_zipfile_serialization="before" not in form)
    llm = make_llm(folder)
    assert llm.implementation == "tuned"
    assert_runs_as(llm, reference(tiny_model))


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_pickle_is_never_run(tmp_path, kind):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_tiny(tmp_path, kind)
    (tmp_path / "model.safetensors").unlink()
    torch.save({HEAD: Code()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin: .* not tensors"):
        LLM(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ValueError, match=f"cannot read .*{name.partition('.')[0]}"):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    with pytest.raises(ValueError, match=f"has no {name}"):
        LLM(folder)


@pytest.mark.parametrize("name", ["self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"])
def test_weights_that_are_not_numbers(make_llm, folder, backend, name):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors[f"model.layers.0.{name}.weight"][0, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    llm = make_llm(folder, backend=backend)
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate(["abc", "def"])
    assert llm.stats().blocks_used == 0
