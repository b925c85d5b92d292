import json
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain
from pathlib import Path

import pytest
import torch
from by_hand import batch_from, run
from families import CASES, FULL, saved
from safetensors.torch import load_file
from tiny import SIZES, prompt_of, reference, reference_logits, save_tiny
from transformers import AutoConfig, LlamaConfig

from kvfork.backends.choice import choose_platform
from kvfork.backends.layout import CacheShape
from kvfork.backends.rotary import frequencies
from kvfork.models.cache import caches_of
from kvfork.models.families import FAMILIES, HARMLESS, spec_of, spec_of_loaded
from kvfork.models.pieces import Piece, parts_of

# What a family's defaults lack for a model with each kind of layer that it has.
NEEDED = {
    "glm4_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 16},
}


def spec_in(folder):
    return spec_of(json.loads((Path(folder) / "config.json").read_text()))


@pytest.mark.parametrize("name", CASES)
def test_a_family_names_the_tensors_of_transformers_and_rotates_as_it_does(name):
    spec, model = spec_in(saved(name)), reference(saved(name))
    tensors = {k: v.shape for k, v in model.state_dict().items() if k not in spec.ties()}
    assert spec.shapes() == tensors
    assert spec == spec_of_loaded(model.config)
    rotaries = {getattr(layer.mixer, "rotary", None) for layer in spec.layers} - {None}
    theirs = {tuple(b.tolist()) for n, b in model.named_buffers() if n.endswith("inv_freq")}
    assert {tuple(frequencies(rotary).tolist()) for rotary in rotaries} == theirs


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_knows_every_setting_and_its_default(kind):
    config = AutoConfig.for_model(kind, **NEEDED.get(kind, {}))
    assert spec_of({"model_type": kind, **NEEDED.get(kind, {})}) == spec_of_loaded(config)
    names = {field.name for field in fields(config) if not HARMLESS.fullmatch(field.name)}
    assert names - FAMILIES[kind].DEFAULTS.keys() == {"is_encoder_decoder"}


@pytest.mark.parametrize("name", CASES)
def test_settings_as_written_give_the_spec_that_the_engine_runs(name):
    kind, settings = CASES[name]
    settings = SIZES | settings
    loaded = AutoConfig.for_model(kind, **deepcopy(settings))
    assert spec_of({"model_type": kind, **settings}) == spec_of_loaded(loaded)


def test_a_setting_that_transformers_has_gained_is_not_ignored():
    @dataclass(repr=False, kw_only=True)
    class Later(LlamaConfig):
        residual_gain: float = 1.0

    assert spec_of_loaded(Later())
    with pytest.raises(ValueError, match="residual_gain"):
        spec_of_loaded(Later(residual_gain=0.5))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llama", "hidden_act", "relu2"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "per_layer_config", {"0": {"head_dim": 8}}),
        ("llama", "rope_parameters", {"rope_type": "default", "novel": 1}),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3_text", "layer_types", ["chunked_attention"] * 26),
        ("gemma4_text", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("gemma4_text", "num_kv_shared_layers", 29),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 32),
        ("qwen3_next", "hidden_act", "gelu_new"),
        ("lfm2_moe", "layer_types", None),
        ("lfm3", "layer_types", ["linear_attention"] * 24),
        ("gemma4_unified_text", "use_bidirectional_attention", "all"),
        ("glm4_moe", "n_group", 3),
        ("glm4_moe", "topk_group", 2),
        ("olmo3", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("granite", "residual_multiplier", 0),
    ],
)
def test_a_setting_that_no_spec_runs_is_named(kind, name, value):
    with pytest.raises(ValueError, match=name):
        spec_of({"model_type": kind, **NEEDED.get(kind, {}), name: value})


def expected_part(weight, tensor):
    tensor, chosen = tensor.mT if weight.transposed else tensor, list(chain(*weight.runs))
    if not chosen:
        return tensor
    return tensor[..., chosen, :] if weight.matrix else tensor[..., chosen]


@pytest.mark.parametrize("name", ["phi3", "gpt_oss", "qwen3_moe", "qwen3_next"])
def test_a_tensor_in_pieces_gives_the_same_weights_as_whole(name):
    spec = spec_in(saved(name))
    for key, tensor in reference(saved(name)).state_dict().items():
        whole = {weight: expected_part(weight, tensor) for weight in spec.weights[key]}
        assert {w: part.shape for w, part in whole.items()} == {w: w.shape for w in whole}
        for size in (5, len(tensor)) if spec.weights[key][0].matrix else (len(tensor),):
            built = {weight: torch.zeros(weight.shape) for weight in whole}
            pieces = (Piece(key, tensor[at : at + size], at) for at in range(0, len(tensor), size))
            for weight, first, part in parts_of(spec, pieces):
                built[weight][first : first + len(part)] += part
            assert all(torch.equal(built[weight], whole[weight]) for weight in whole)


def test_interleaved_rows_of_blocks_stay_whole():
    spec = spec_in(saved("qwen3_next"))
    beta = spec.layers[0].mixer.beta.weight
    blocks = torch.arange(12, dtype=torch.uint8)[:, None].repeat(1, 34)
    pieces = Piece(beta.name, blocks[:5]), Piece(beta.name, blocks[5:], 5)
    found = [(first, rows) for weight, first, rows in parts_of(spec, pieces) if weight == beta]
    assert [first for first, _ in found] == [0, 2, 3, 4]
    assert torch.equal(torch.cat([rows for _, rows in found]), blocks[[0, 1, 4, 5, 8, 9]])


def renamed(thing, names):
    if is_dataclass(thing):
        values = {field.name: getattr(thing, field.name) for field in fields(thing)}
        return replace(thing, **{name: renamed(value, names) for name, value in values.items()})
    if isinstance(thing, tuple):
        return tuple(renamed(one, names) for one in thing)
    return names.get(thing, thing)


def test_a_backend_reads_nothing_from_a_name(tmp_path, backend):
    model = save_tiny(tmp_path, "qwen3", head_dim=12, attention_bias=True)
    spec, tokens = spec_in(model), prompt_of(9)
    names = {name: f"tensor {index}" for index, name in enumerate(spec.shapes())}
    shape = CacheShape(caches_of(spec), 1, 16, torch.float32)
    runner = choose_platform("cpu", backend).open_native(renamed(spec, names), shape)
    tensors = load_file(tmp_path / "model.safetensors")
    runner.model.load(Piece(names[name], tensor) for name, tensor in tensors.items())
    _, read = run(runner, batch_from(tokens, [(0, 9, 1)], [[0]]), logits=[0])
    expected = reference_logits(model, tokens, [0])
    torch.testing.assert_close(torch.stack(read["logits"]), expected, atol=1e-3, rtol=0)


def test_the_example_in_the_docs_is_the_real_family():
    page = Path(__file__).parents[2] / "docs" / "contributing.md"
    assert Path(FAMILIES["ministral3"].__file__).read_text() in page.read_text()
