import json

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from wrappers import WRAPPED, build_wrapper

from kvfork import LLM
from kvfork.models.families import WRAPPERS

TEXT = "model.language_model."


def test_every_wrapper_has_a_case():
    assert WRAPPED.keys() == WRAPPERS.keys()


@pytest.mark.parametrize("kind", WRAPPED)
def test_the_text_model_runs_without_the_shards_of_its_towers(make_llm, tmp_path, caplog, kind):
    model = build_wrapper(kind)
    model.save_pretrained(tmp_path, max_shard_size="4KB")  # Under the names that are published.
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    text = {file for name, file in shards.items() if "language_model" in name or "lm_head" in name}
    towers = set(shards.values()) - text
    assert towers
    for file in towers:
        (tmp_path / file).unlink()
    llm = make_llm(tmp_path)
    assert llm.implementation == "tuned"
    assert_runs_as(llm, model)
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    "prefix", [TEXT, "language_model.model.", f"{TEXT}model.", "language_model.model.model."]
)
def test_each_prefix_that_transformers_has_saved(make_llm, tmp_path, prefix):
    model = build_wrapper("mistral3")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert f"{TEXT}norm.weight" in load_file(tmp_path / "model.safetensors")
    rewrite(tmp_path, lambda tensors: {k.replace(TEXT, prefix): v for k, v in tensors.items()})
    assert_runs_as(make_llm(tmp_path), model)


def test_a_checkpoint_of_qwen3_5_as_a_text_model(make_llm, tmp_path, caplog):
    model = build_wrapper("qwen3_5")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(42, 84)})
    llm = make_llm(tmp_path)
    text = AutoModelForCausalLM.from_pretrained(tmp_path)
    text.model.norm.weight.data += 0.5
    llm.load_weights(text)
    assert_runs_as(llm, text)
    text.config.save_pretrained(tmp_path)
    assert_runs_as(make_llm(tmp_path), model)
    assert "left out" not in caplog.text


def test_a_setting_of_the_text_model_goes_to_the_adapter(make_llm, tmp_path):
    model = build_wrapper("mistral3", hidden_act="relu")
    model.save_pretrained(tmp_path)
    llm = make_llm(tmp_path)
    assert llm.implementation == "transformers"
    assert_runs_as(llm, model)


def test_a_quantised_text_model_is_refused(tmp_path):
    config = build_wrapper("gemma3").config
    config.save_pretrained(tmp_path)
    text = config.text_config.to_dict() | {"quantization_config": {"quant_method": "hqq"}}
    configure(tmp_path, text_config=text)
    with pytest.raises(ValueError, match=r"quantization_config \(hqq\)"):
        LLM(tmp_path)
