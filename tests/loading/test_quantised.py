"""FP8, AWQ, GPTQ and compressed-tensors, against transformers on the dequantised weights."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from quantised_checkpoints import KINDS, save_quantised
from safetensors.torch import load_file
from tiny import prompt_of, reference, reference_logprobs, runner_of, save_tiny

from kvfork import LLM, plan
from kvfork.backends.torch.packed import tensors_of
from kvfork.models.formats import weight_bytes

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
SHAPES = {
    "qwen2": {},
    "phi3": {"pad_token_id": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3},
    "qwen3_next": {
        "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3,
        "num_experts_per_tok": 2, "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    },
}  # fmt: skip
DOWN = "model.layers.0.mlp.down_proj"
TOKENS = prompt_of(40)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The quantised model's folder, and that of its floats."""
    root = tmp_path_factory.mktemp("quantised")

    def make(kind, family="qwen2"):
        if not (source := root / family).exists():
            save_tiny(source, family, **SIZES | SHAPES[family])
            rewrite(source, lambda all: {k: v / (3 if v.ndim == 2 else 1) for k, v in all.items()})
        folder, floats = root / f"{family}-{kind}", root / f"{family}-{kind}-floats"
        return folder if folder.exists() else save_quantised(source, folder, kind, floats), floats

    return make


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda *which: shutil.copytree(saved(*which)[0], tmp_path / "copy")


def logprobs(llm):
    with llm.branch(TOKENS[:1]) as root:
        return torch.tensor(llm.logprobs(root, [TOKENS[1:]])[0])


def error(found, floats):
    """The median, since rounding may send a token to another expert."""
    return (found - torch.tensor(reference_logprobs(floats, TOKENS[:1], TOKENS[1:]))).abs().median()


@torch.no_grad()
def rounded(floats, fp8):
    """transformers' logprobs in bfloat16, perhaps with each product's inputs in FP8."""

    def to_fp8(_, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scales).to(torch.float8_e4m3fn).bfloat16() * scales

    model = deepcopy(reference(floats)).bfloat16()
    for name, module in model.named_modules():
        if fp8 and name.endswith("_proj"):
            module.register_forward_pre_hook(to_fp8)
    logits = model(torch.tensor([TOKENS[:-1]])).logits[0]
    return logits.float().log_softmax(1)[range(len(logits)), TOKENS[1:]]


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "qwen2") for kind in KINDS),
        *((kind, "qwen3_moe") for kind in ("awq", "gptq-act-order", "fp8-blocks", "NVFP4")),
        *((kind, "phi3") for kind in ("gptq-act-order", "fp8-odd-blocks")),
        ("W4A16", "mixtral"),
        ("gptq", "qwen3_next"),
    ],
)
@pytest.mark.grid(14)
def test_each_runs_as_its_dequantised_weights(make_llm, saved, kind, family, monkeypatch, caplog):
    monkeypatch.setattr("kvfork.loading.quantised.module.REPACKED_VALUES", 40_000)
    folder, floats = saved(kind, family)
    assert_runs_as(make_llm(folder, dtype="float32"), reference(floats))
    # This model is in float32, and the torch backend rounds nothing more.
    assert_runs_as(portable := make_llm(folder, backend="torch"), reference(floats))
    fp8 = "fp8" in kind.lower()  # The native kernels round activations to 8 bits.
    allowed = error(rounded(floats, fp8), floats) * (1 if fp8 else 2.5)
    assert error(logprobs(make_llm(folder)), floats) < allowed
    assert "left out" not in caplog.text

    weights, size = runner_of(portable).model.weights, (folder / "model.safetensors").stat().st_size
    linears = [weights.embedding(weights._spec.embedding), *weights.products.values()]
    assert sum(one.nbytes for its in linears for one in tensors_of(its.weight)) < 1.1 * size
    assert weight_bytes(weights._spec, 4) < 1.1 * size
    planned = plan(model=folder, prompt_length=1, output_length=1)["weight_bytes"]
    assert planned == pytest.approx(weight_bytes(weights._spec, 4), rel=0.04)


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "fp8-blocks", "NVFP4"])
def test_a_row_has_the_same_bits_in_any_batch(make_llm, saved, kind):
    folder, _ = saved(kind, "qwen3_moe")
    assert torch.equal(logprobs(make_llm(folder)), logprobs(make_llm(folder, max_batch_tokens=3)))


def test_experts_in_fp8_may_be_stacked(make_llm, saved, copy_of):
    def stack(tensors):
        at = "model.layers.0.mlp.experts"
        for name, parts in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
            for key, end in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
                each = [[tensors.pop(f"{at}.{e}.{p}_proj.{key}") for p in parts] for e in range(4)]
                tensors[f"{at}.{name}{end}"] = torch.stack(list(map(torch.cat, each)))
        return tensors

    rewrite(folder := copy_of("fp8-blocks", "qwen3_moe"), stack)
    apart, _ = saved("fp8-blocks", "qwen3_moe")
    assert torch.equal(logprobs(make_llm(folder)), logprobs(make_llm(apart)))


def test_older_files_have_act_order_and_biases_of_zeros(make_llm, saved, copy_of, caplog):
    spans = torch.arange(384).roll(5) // 128
    folder, floats = copy_of("W4A16"), deepcopy(reference(saved("W4A16")[1]))
    extras = {f"{DOWN}.weight_g_idx": spans.int(), f"{DOWN}.bias": torch.zeros(256)}
    rewrite(folder, lambda tensors: tensors | extras)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    configure(folder, quantization_config=config)
    scales = load_file(folder / "model.safetensors")[f"{DOWN}.weight_scale"]
    floats.get_submodule(DOWN).weight.data *= scales[:, spans] / scales.repeat_interleave(128, 1)
    assert_runs_as(make_llm(folder, backend="torch"), floats)
    assert "left out" not in caplog.text


def test_shards_may_part_a_matrix_from_its_scales(make_llm, saved, copy_of):
    folder, index = copy_of("awq"), {}
    for file, scales in ("a.safetensors", True), ("b.safetensors", False):
        shutil.copy(folder / "model.safetensors", folder / file)
        rewrite(
            folder,
            lambda all, s=scales: {k: v for k, v in all.items() if ("scales" in k) == s},
            file,
        )
        index |= dict.fromkeys(load_file(folder / file), file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert torch.equal(logprobs(make_llm(folder)), logprobs(make_llm(saved("awq")[0])))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_lora_runs_on_reordered_inputs(make_llm, saved, backend):
    from peft import LoraConfig, get_peft_model

    folder, floats = saved("gptq-act-order")
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted, llm = (
        get_peft_model(deepcopy(reference(floats)), config),
        make_llm(folder, backend=backend),
    )
    llm.load_lora("a", adapted)
    [found] = llm.logprobs(llm.branch(TOKENS[:1], lora="a"), [TOKENS[1:]])
    expected = logprobs(make_llm(adapted, tokenizer=floats))
    assert (torch.tensor(found) - expected).abs().mean() < 0.1 * (
        logprobs(llm) - expected
    ).abs().mean()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_model_in_fp8_takes_a_trainers_weights(make_llm, saved, backend):
    folder, floats = saved("fp8-blocks")
    llm, changed = (
        make_llm(folder, backend=backend, quantization="fp8"),
        deepcopy(reference(floats)),
    )
    changed.get_submodule(DOWN).weight.data.neg_()
    before, expected = logprobs(llm), logprobs(make_llm(changed, tokenizer=floats))
    llm.load_weights(changed)
    assert (logprobs(llm) - expected).abs().mean() < 0.15 * (before - expected).abs().mean()


def test_quantization_may_only_confirm_the_files(make_llm, saved):
    folder, floats = saved("awq")
    with pytest.raises(ValueError, match="cannot replace the weights of a model in INT4"):
        make_llm(folder, quantization="awq_marlin").load_weights(reference(floats))
    with pytest.raises(ValueError, match="or awq as the model's files are, not 'gptq'"):
        LLM(folder, quantization="gptq")
    with pytest.raises(ValueError, match="already INT4"):
        LLM(folder, quantization="int8")
    with pytest.raises(ValueError, match=r"\(awq\) is not supported in new weights"):
        make_llm(floats).load_weights(folder)


def _nan(tensor):
    return tensor.index_fill(0, torch.tensor(0), torch.nan)


@pytest.mark.parametrize(
    ("kind", "key", "change", "cause"),
    [
        ("awq", "scales", lambda t: t[1:], r"has shape \(2, 256\); .* says \(3, 256\)"),
        ("awq", "scales", _nan, "has values that are not finite"),
        ("awq", "qzeros", lambda t: t[:, 1:], "has shape"),
        ("awq", "qweight", lambda t: t.T.contiguous(), "has shape"),
        ("awq", "qweight", lambda t: t.short(), "is torch.int16"),
        ("awq", "qzeros", None, ""),
        ("awq", "pre_quant_scale", lambda _: torch.ones(384), ", which kvfork cannot apply"),
        ("awq", "bias", lambda _: torch.ones(256), ", which kvfork cannot apply"),
        ("gptq", "g_idx", lambda t: t + 1, "does not give each scale 128 inputs"),
        ("gptq", "g_idx", lambda t: t[1:], "has shape"),
        ("fp8-blocks", "weight_scale_inv", lambda t: t.T.contiguous(), "has shape"),
        ("fp8-blocks", "weight", lambda t: t.float(), "is torch.float32"),
        ("fp8-rows", "weight_scale", _nan, "has values that are not finite"),
        ("W4A16", "weight_scale", lambda t: t.repeat(1, 2), "has shape"),
        ("W4A16", "weight_packed", None, ""),
        ("W4A16_ASYM", "weight_zero_point", lambda t: t[1:], "has shape"),
        ("W8A8", "weight_zero_point", lambda _: torch.ones(256, 1).char(), "is not zero"),
        ("NVFP4", "weight_global_scale", torch.zeros_like, "has values that are not finite"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(copy_of, kind, key, change, cause):
    def changed(tensors):
        old = tensors.pop(name, None)
        return tensors | ({name: change(old)} if change else {})

    name = f"{DOWN}.{key}"
    rewrite(folder := copy_of(kind), changed)
    with pytest.raises(ValueError, match=f"{name.removesuffix('_packed')} ?{cause}"):
        LLM(folder)


def test_fp8_with_no_scales_and_a_file_that_is_cut_off_are_named(copy_of):
    file = (folder := copy_of("fp8-blocks")) / "model.safetensors"
    rewrite(folder, lambda all: {k: v for k, v in all.items() if k != f"{DOWN}.weight_scale_inv"})
    with pytest.raises(ValueError, match=f"{DOWN}.weight is quantised to .* and has no scales"):
        LLM(folder)
    data = file.read_bytes()
    file.write_bytes(
        data[: data.index(load_file(file)[f"{DOWN}.weight"].view(torch.uint8)[9].numpy().tobytes())]
    )
    with pytest.raises(ValueError, match=f"cut off, from the tensor {DOWN}.weight on"):
        LLM(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "(bitsandbytes) is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "gptq", "group_size": "128"}, "group_size must be"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size must be"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {}}}, "lacks 'weights'"),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}},
            "'sparse-bitmask'",
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}},
            },
            "a transform's location is 'input'",
        ),
    ],
)
def test_other_settings_are_refused_by_name(tiny_model, tmp_path, config, cause):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    configure(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match=re.escape(cause)):
        LLM(tmp_path)


def test_a_model_that_does_not_fit_says_what_would_before_it_reads_a_weight(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # Llama 2 7B.
    for gib, advice in (
        (8, r"int8' \(6.5 GiB\); .*int4"),
        (5, ": quantization='int4'"),
        (3, "smaller"),
    ):
        monkeypatch.setattr("kvfork.loading.fit.room_on", lambda _, gib=gib: gib << 30)
        with pytest.raises(MemoryError, match=f"take 12.6 GiB, and cpu has {gib}.0 GiB .*{advice}"):
            LLM(tmp_path)
    configure(tmp_path, quantization_config={"quant_method": "fp8"})
    monkeypatch.setattr("kvfork.loading.fit.room_on", lambda _: 5 << 30)
    with pytest.raises(MemoryError, match="too: its 16-bit checkpoint with quantization='int4'"):
        LLM(tmp_path, backend="torch")


def test_one_that_fits_is_not_refused_for_patterns_that_kvfork_cannot_match(
    make_llm, copy_of, monkeypatch
):
    folder = copy_of("W4A16", "mixtral")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["targets"] = ["re:.*self_attn", "re:.*w[123]$"]
    configure(folder, quantization_config=config)
    room = 1.1 * (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr("kvfork.loading.fit.room_on", lambda _: room)
    assert make_llm(folder).implementation == "tuned"
