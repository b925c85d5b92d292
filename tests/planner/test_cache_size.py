import json

import pytest
import torch
from families import saved
from tiny import reference
from transformers import AutoConfig, AutoModelForCausalLM

from kvfork import plan

LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LATENT = {**LLAMA, "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
GLM = {
    "num_layers": 28,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
}
HYBRID = {**LLAMA, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}


@pytest.fixture
def size(tmp_path):
    def size(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
        result = plan(model=tmp_path, prompt_length=1, output_length=1, **options)
        return result["kv_bytes_per_token"], " ".join(result["notes"])

    return size


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 24}),
        ("gemma2", {"num_key_value_heads": 1, "head_dim": 16}),
        ("gpt2", {}),
        ("gpt_bigcode", {"multi_query": True}),
        ("falcon", {"multi_query": True}),
    ],
)
def test_the_size_is_that_of_a_real_cache(size, model_type, options):
    shape = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 9}
    config = AutoConfig.for_model(model_type, **shape, **options)
    model = AutoModelForCausalLM.from_config(config)
    cache = model(torch.ones(1, 1, dtype=torch.long), use_cache=True).past_key_values
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert size(config.to_dict(), kv_dtype="float32")[0] == real


@pytest.mark.parametrize(
    ("config", "options", "expected", "note"),
    [
        ({"text_config": LLAMA, "vision_config": {"hidden_size": 8}}, {}, 131_072, ""),
        (LLAMA, {"kv_dtype": "fp8"}, 65_536, "scales"),
        (LLAMA, {"kv_dtype": "int8"}, 65_536 + 32 * 8 * 4, ""),
        (LATENT, {"kv_dtype": "int8"}, 35_136 + 61 * 4, ""),
        (LLAMA, {"tensor_parallel_size": 4}, 32_768, ""),
        (LLAMA, {"tensor_parallel_size": 16}, 16_384, "replicated"),
        (LATENT, {"tensor_parallel_size": 8}, 70_272, "replicated"),
        (GLM, {}, 28_672, ""),
        (HYBRID, {}, 32_768, "24 of 32 layers are recurrent"),
        ({**LLAMA, "sliding_window": 4096}, {}, 131_072, "window of 4096"),
        ({"model_type": "mamba"}, {"kv_bytes_per_token": 7}, 7, "as given"),
    ],
)
def test_sizes_and_what_they_count(size, config, options, expected, note):
    found, notes = size(config, **options)
    assert found == expected
    assert note in notes


def test_sizes_that_a_config_leaves_out_are_its_classs(size):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 62}
    found, notes = size({"model_type": "gemma3", "text_config": text})
    assert found == 62 * 2 * 4 * AutoConfig.for_model("gemma3_text").head_dim * 2
    assert "52 of 62 layers have a window of 4096" in notes


def test_layers_of_two_widths_and_layers_with_no_cache_are_sized_as_they_are(size):
    model = reference(saved("gemma4"))
    cache = model(torch.ones(1, 1, dtype=torch.long), use_cache=True).past_key_values
    real = sum(one.keys.nbytes + one.values.nbytes for one in cache.layers if one.keys is not None)
    assert size(model.config.to_dict(), kv_dtype="float32")[0] == real


def test_a_plan_says_how_much_of_the_cache_is_state():
    result = plan(
        model=saved("qwen3_5"), prompt_length=32, output_length=9, n=8, kv_dtype="float32"
    )
    state = 2 * (4 * 9 * 21 + 3 * (2 * 2 * 9 + 4 * 21)) * 4  # Two layers, with their convolutions.
    blocks = (2 + 8) * 16 * 2 * 2 * 24 * 4
    cow = result["runs"][0]["policies"]["cow"]
    assert result["state_bytes_per_sample"] == state
    assert (cow["peak_states"], cow["peak_bytes"]) == (9, 9 * state + blocks)
    assert f"Recurrent state is {9 * state / cow['peak_bytes']:.0%} of that peak" in str(result)


def test_a_pool_with_no_room_for_a_sequences_states_is_refused():
    with pytest.raises(ValueError, match="with the states of one sequence, takes 20,928"):
        plan(model=saved("qwen3_5"), prompt_length=1, output_length=1, kv_memory=10_000)


def test_a_window_that_is_switched_off_is_not_mentioned(size):
    assert "window" not in size({**LLAMA, "sliding_window": 9, "use_sliding_window": False})[1]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {**LLAMA, "mamba_d_state": 16},
        {**LLAMA, "layer_types": ["new_attention"]},
        {**LLAMA, "n_recurrent_loops": 2},
        {"text_config": {**LATENT, "model_type": "longcat_flash"}},
        {**LLAMA, "is_encoder_decoder": True},
        {**LLAMA, "num_key_value_heads": [8, 4]},
        {**LLAMA, "num_hidden_layers": -1},
    ],
)
def test_a_config_that_cannot_be_sized_is_refused_by_name(size, config):
    with pytest.raises(ValueError, match=r"model type odd.*--kv-bytes-per-token"):
        size({**config, "model_type": "odd"})


def test_a_hub_id_fetches_only_the_config(tmp_path, monkeypatch):
    (tmp_path / "c").write_text(json.dumps(LLAMA))
    hub = {("org/model", "config.json"): tmp_path / "c"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: hub[key])
    assert plan(model="org/model", prompt_length=1, output_length=1)["kv_bytes_per_token"] == 2**17
    with pytest.raises(OSError, match="org/other is no file or folder"):
        plan(model="org/other", prompt_length=1, output_length=1)
