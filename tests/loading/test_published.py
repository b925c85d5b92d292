"""Checkpoints as their makers publish them, where that is not as they are in memory."""

import shutil

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from families import saved
from safetensors.torch import load_file
from tiny import reference

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


def with_a_guessing_layer(tensors):
    last = {name: one for name, one in tensors.items() if ".layers.2." in name}
    last["model.layers.2.eh_proj.weight"] = torch.ones(42, 84)
    last["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    return tensors | {name.replace(".layers.2.", ".layers.3."): one for name, one in last.items()}


def with_a_guessing_head(tensors):
    first = {name: one for name, one in tensors.items() if ".layers.0." in name}
    return tensors | {name.replace("model.", "mtp."): one for name, one in first.items()}


# A part of some tensor's name, what `save_pretrained` leaves out, and the settings of its time.
PUBLISHED = {
    "mixtral": (
        "block_sparse_moe.experts.4.w3", dict, {"rope_parameters": ..., "rope_theta": 1e6}
    ),
    "lfm2_moe": ("feed_forward.experts.6.w2", dict, {"rope_parameters": ..., "rope_theta": 1e6}),
    "lfm3": ("self_attn.gate_proj", dict, {}),
    "glm4_moe": (
        "layers.3.mlp.experts.0.up_proj", with_a_guessing_layer,
        {"rope_parameters": ..., "rope_theta": 1e4, "num_nextn_predict_layers": 1},
    ),
    "qwen3_next": (
        "mtp.layers.0.mlp.experts.0.up_proj", with_a_guessing_head,
        {"rope_parameters": ..., "rope_theta": 1e4},
    ),
    "olmo3": ("q_norm", dict, {"rope_parameters": ..., "rope_theta": 5e5, "rope_scaling": YARN}),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_loads_and_serves_as_an_update(make_llm, tmp_path, caplog, name):
    (part, change, settings), model = PUBLISHED[name], reference(saved(name))
    folder = shutil.copytree(saved(name), tmp_path / "model")
    rewrite(folder, change)
    configure(folder, **settings)
    tensors = load_file(folder / "model.safetensors")
    assert any(part in one for one in tensors)
    llm = make_llm(folder)
    assert llm.implementation == "tuned"
    assert_runs_as(llm, model)
    assert "left out" not in caplog.text
    for weights in folder, tensors:
        llm.load_weights({key: -one for key, one in model.state_dict().items()})
        llm.load_weights(weights)
        assert_runs_as(llm, model)
