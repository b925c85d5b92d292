import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_exact

from kvfork import LLM, SamplingParams


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(folder, settings, message):
    configure(folder, **settings)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_a_head_that_differs_is_not_tied(make_llm, folder):
    configure(folder, tie_word_embeddings=True)
    assert_exact(str(folder), make_llm(folder).generate("abc", SamplingParams(max_tokens=5))[0])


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
