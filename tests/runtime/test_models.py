import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_exact, prompt_of, reference_logits, reference_logprobs, save_tiny

from kvfork import LLM, SamplingParams
from kvfork.runtime import placement
from kvfork.runtime.machine import free_memory

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILY = {
    "llama2": ("llama", {"num_key_value_heads": 4, "shard": "20KB"}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "odd": ("llama", {"hidden_size": 33, "intermediate_size": 1301, "head_dim": 6,
                      "vocab_size": 331, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128, "attention_bias": True}),
}  # fmt: skip


@pytest.mark.parametrize("name", FAMILY)
def test_the_family_matches_transformers(make_llm, tmp_path, backend, name):
    kind, settings = FAMILY[name]
    model = save_tiny(tmp_path, kind, **settings)
    llm = make_llm(model, backend=backend, max_batch_tokens=100)
    params = SamplingParams(n=3, max_tokens=12, seed=0, ignore_eos=True)
    for result in llm.generate([prompt_of(300), prompt_of(5)], params):
        assert_exact(model, result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_default_dtype_is_the_checkpoints(make_llm, tmp_path, isa, dtype):
    model = save_tiny(tmp_path, dtype=dtype)
    for backend in (f"native-{isa}", "torch"):
        llm = make_llm(model, backend=backend, num_blocks=None, kv_memory="3MiB")
        assert llm.stats().blocks_total == 3 * 2**20 // (2 * 2 * 2 * 12 * 16 * 2)
        assert_no_worse_than_transformers(llm, model, [prompt_of(40)], dtype)


def assert_no_worse_than_transformers(llm, model, prompts, dtype):
    ours, theirs = [], []
    for result in llm.generate(
        prompts, SamplingParams(n=3, max_tokens=24, seed=0, ignore_eos=True)
    ):
        for output in result.outputs:
            sequence = model, result.prompt_token_ids, output.token_ids
            exact = torch.tensor(reference_logprobs(*sequence))
            ours.append(torch.tensor(output.token_logprobs) - exact)
            theirs.append(torch.tensor(reference_logprobs(*sequence, dtype)) - exact)
    assert torch.cat(ours).abs().mean() <= torch.cat(theirs).abs().mean()


def test_smollm2_in_float32(make_llm, smol, backend):
    llm, chat = (
        make_llm(smol, backend=backend, dtype="float32"),
        [{"role": "user", "content": "Hi"}],
    )
    params = [
        SamplingParams(n=3, max_tokens=12, seed=0),
        SamplingParams(max_tokens=12, temperature=0),
    ]
    sampled, greedy = llm.chat([chat, chat], params)
    assert_exact(smol, sampled)
    tokens = greedy.outputs[0].token_ids
    assert tokens == reference_logits(smol, greedy.prompt_token_ids, tokens).argmax(-1).tolist()


def test_smollm2_at_its_own_dtype(make_llm, smol, backend):
    llm = make_llm(smol, backend=backend)
    assert_no_worse_than_transformers(llm, smol, ["A brick can be used to"], torch.bfloat16)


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"), ("device", "moon"), ("backend", "fast"), ("threads", 0),
        ("block_size", 0), ("kv_memory", "1kB"), ("num_blocks", 0), ("num_blocks", 2**31),
        ("max_batch_tokens", 0),
        ("share", "no"), ("tokenizer", 3),
    ],
)  # fmt: skip
def test_bad_engine_arguments_are_named(tiny_model, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        LLM(tiny_model, **{name: value})


def test_the_default_backend_is_native(make_llm, monkeypatch, isa):
    assert make_llm(backend="auto").backend.startswith("native-")
    monkeypatch.setenv("KVFORK_ISA", isa)
    assert make_llm(backend="auto").backend == f"native-{isa}"
    monkeypatch.setenv("KVFORK_ISA", "mmx")
    with pytest.raises(ValueError, match="KVFORK_ISA"):
        make_llm()


def test_without_kernels_it_says_so(make_llm, monkeypatch, caplog):
    monkeypatch.setattr(placement, "instruction_sets", list)
    assert make_llm(backend="auto").backend == "torch"
    assert "slower torch backend" in caplog.text
    with pytest.raises(ValueError, match="not available"):
        make_llm(backend="native")


def test_free_memory_respects_a_container(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 7\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert free_memory(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > 5000


def test_the_tuned_decoder_loads_without_transformers_model_code(tiny_model):
    """Importing it would raise the process's peak memory."""
    code = (
        f"import sys, kvfork; kvfork.LLM({tiny_model!r}, num_blocks=4);"
        "print({'peft', 'kvfork.runtime.live', 'transformers.modeling_utils'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
