"""Adapters that are not merged, against PEFT."""

import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from families import BEYOND_LLAMA, saved
from gguf_files import converted, live
from loras import logprobs_under, with_lora
from tiny import SIZES, prompt_of, reference, runner_of, save_tiny
from transformers import AutoConfig, AutoModelForCausalLM

from kvfork import SamplingParams
from kvfork.backends.cpu.backend import instruction_sets
from kvfork.loading.sources.updates import Folder
from kvfork.models.lora import MAX_LORA_RANK, MAX_LORAS, Factors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
PARAMS = SamplingParams(n=2, seed=0, max_tokens=6, ignore_eos=True, top_logprobs=2)
TOKENS = prompt_of(40)
QUERY = "model.layers.0.self_attn.q_proj.weight"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def logprobs(llm, lora=None, tokens=TOKENS):
    with llm.branch(tokens[:1], lora=lora) as root:
        return torch.tensor(llm.logprobs(root, [tokens[1:]])[0])


def assert_as(llm, lora, model):
    expected = torch.tensor(logprobs_under(model, TOKENS))
    torch.testing.assert_close(logprobs(llm, lora), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["odd", "biased", *BEYOND_LLAMA, "gpt2", "olmo2"])
@pytest.mark.grid(12)
def test_each_family_beside_its_base(make_llm, tmp_path, name):
    folder = save_tiny(tmp_path, name) if name in ("gpt2", "olmo2") else saved(name)
    models = {"a": with_lora(folder, 1, r=3), None: reference(folder), "b": with_lora(folder, 2)}
    for backend in "native", "torch":
        llm = make_llm(folder, backend=backend)
        for lora in "ab":
            llm.load_lora(lora, models[lora])
        each = [replace(PARAMS, lora=lora) for lora in models]
        for result, model in zip(llm.generate([TOKENS] * 3, each), models.values(), strict=True):
            output = result.outputs[1]
            expected = logprobs_under(model, TOKENS + output.token_ids)[-6:]
            assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
        assert not llm.stats().prefix_hit_tokens


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_what_shares_a_step_changes_no_bit(make_llm, monkeypatch, tiny_model, isa, precision):
    monkeypatch.setenv("KVFORK_ISA", isa)
    options = {"quantization" if "int" in precision else "dtype": precision}
    alone, mixed = make_llm(**options), make_llm(**options, threads=2, max_batch_tokens=37)
    for seed, rank in enumerate([1, 17, 40]):
        model = with_lora(tiny_model, seed, r=rank, lora_alpha=rank)
        for llm in alone, mixed:
            llm.load_lora(str(seed), model)
    each = [replace(PARAMS, lora=lora, n=5) for lora in ("0", "1", None, "2", "0")]
    prompts = [prompt_of(9 + 13 * at) for at in range(5)]
    for prompt, params, result in zip(prompts, each, mixed.generate(prompts, each), strict=True):
        assert alone.generate([prompt], replace(params, n=1))[0].outputs == result.outputs[:1]
    change = torch.tensor(logprobs_under(model, TOKENS)) - logprobs(make_llm())
    found = logprobs(alone, "2") - logprobs(alone)
    assert (found - change).norm() < (0.7 if precision == "int4" else 0.1) * change.norm()


def young_changes(llm, folder):
    """In the logprobs of 4,000 tokens: under PEFT in float32, unmerged, and merged."""
    model = with_lora(folder, size=1e-4, dtype=torch.bfloat16, r=16, lora_alpha=32)
    (wide := with_lora(folder, r=16, lora_alpha=32)).load_state_dict(model.state_dict())
    texts = [prompt_of(500, seed) for seed in range(8)]
    under = [[logprobs_under(one, text) for text in texts] for one in (wide, reference(folder))]
    found = [torch.cat([logprobs(llm, None, text) for text in texts])]
    for weights in model, deepcopy(model).merge_and_unload():
        llm.load_weights(weights)
        found.append(torch.cat([logprobs(llm, None, text) for text in texts]))
    true = torch.tensor(under[0]).flatten() - torch.tensor(under[1]).flatten()
    return true, found[1] - found[0], found[2] - found[0]


def test_a_young_adapter_on_a_16_bit_model(make_llm, backend, tmp_path):
    """Its change is ten times as near to float32's as merging's is, by the share that it has.

    Single tokens also have the noise of activations and cache in 16 bits, either way.
    """
    folder = save_tiny(tmp_path, dtype=torch.bfloat16)
    assert make_llm(with_lora(folder, dtype=torch.bfloat16)).client.facts.dtype == torch.bfloat16
    true, *changes = young_changes(make_llm(folder, backend=backend), folder)
    unmerged, merged = (abs(1 - change @ true / (true @ true)) for change in changes)
    assert unmerged < 0.07 < 0.7 < merged


def test_in_int16_products_it_is_nearer_token_by_token(make_llm, monkeypatch, tmp_path):
    if "avx2" not in instruction_sets():
        pytest.skip("it needs AVX2")
    monkeypatch.setenv("KVFORK_ISA", "avx2")
    config = AutoConfig.for_model("llama", **SIZES)  # Its weights have the usual size of 0.02.
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    true, unmerged, merged = young_changes(make_llm(tmp_path), tmp_path)
    assert 5 * (unmerged - true).norm() < (merged - true).norm()


@pytest.mark.parametrize("name", ["llama3", "phi3"])
def test_over_a_gguf_file(make_llm, tmp_path, name):
    live(name).save_pretrained(tmp_path / "base")
    model = with_lora(tmp_path / "base")
    model.save_pretrained(tmp_path / "lora")
    llm = make_llm(converted(name).write(tmp_path / "model.gguf"))
    llm.load_lora("a", tmp_path / "lora")
    assert_as(llm, "a", model)
    llm.load_weights(tmp_path / "lora")
    assert_as(llm, None, model)
    with pytest.raises(ValueError, match="GGUF"):
        llm.release_cache(weights=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_alpha": 3, "target_modules": ["k_proj", "up_proj"]},
        {
            "rank_pattern": {"q_proj": 2, r"layers\.1\..*": 6},
            "alpha_pattern": {"^model.*n_proj": 1},
        },
    ],
)
def test_a_folder_is_read_as_peft_reads_it(make_llm, tiny_model, tmp_path, settings):
    model, llm = with_lora(tiny_model, **settings), make_llm()
    model.save_pretrained(tmp_path, safe_serialization="use_rslora" in settings)
    llm.load_lora("a", tmp_path)
    assert_as(llm, "a", model)
    llm.load_weights(Folder(tmp_path))
    assert_as(llm, None, model)


def test_a_name_again_replaces_it_in_branches_too(make_llm, tiny_model, tmp_path):
    llm, (first, second) = make_llm(), (with_lora(tiny_model, seed) for seed in (1, 2))
    llm.load_lora("a", first)
    forks, plain = llm.branch(TOKENS, lora="a").fork(3), llm.branch(TOKENS)
    one = replace(PARAMS, n=1)
    llm.extend([*forks, plain], one)
    llm.save(forks, tmp_path / "tree")
    computed = llm.stats().tokens_computed
    llm.load_lora("a", second)
    for fork, output in zip(forks, llm.extend([*forks, plain], one), strict=False):
        expected = logprobs_under(second, fork.token_ids)[-6:]
        assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert llm.stats().tokens_computed - computed == len(TOKENS) + 3 * 11 + 6
    assert llm.weights_version == 0
    with pytest.raises(ValueError, match="saved with another LoRA as 'a'"):
        llm.load(tmp_path / "tree")
    with pytest.raises(ValueError, match="lora is not the branch's own"):
        llm.extend(plain, replace(one, lora="a"))
    llm.unload_lora("a")
    for refused in (
        lambda: llm.extend(forks, one),
        lambda: llm.next_logprobs(forks),
        lambda: llm.generate([TOKENS], replace(PARAMS, lora="a")),
        lambda: llm.branch(TOKENS, lora="a"),
        lambda: llm.unload_lora("a"),
        lambda: llm.load(tmp_path / "tree"),
    ):
        with pytest.raises(ValueError, match="no LoRA is loaded as 'a'"):
            refused()
    llm.load_lora("a", first)
    loaded, computed = llm.load(tmp_path / "tree")[0], llm.stats().tokens_computed
    [output] = llm.extend(loaded, one)
    expected = logprobs_under(first, loaded.token_ids)[-6:]
    assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert llm.stats().tokens_computed - computed == 6


def test_an_update_sends_what_has_changed(make_llm, tiny_model, monkeypatch, tmp_path):
    model = with_lora(tiny_model, modules_to_save=["norm"])
    llm, sent = make_llm(model), []
    load = (decoder := runner_of(llm).model).load

    def noting(pieces):
        load(pieces := list(pieces))
        sent[:] = [piece.name for piece in pieces if "norm" not in piece.name]

    def update(expected):
        llm.load_weights(model)
        assert_runs_as(llm, model)
        assert sent == expected or len(sent) == expected

    monkeypatch.setattr(decoder, "load", noting)
    llm.save(llm.branch(TOKENS), tmp_path / "tree")
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data += 0.02
    update([])
    with pytest.raises(ValueError, match="other weights"):
        llm.load(tmp_path / "tree")
    model.get_input_embeddings().weight.data[TOKENS[3]] += 1  # PyTorch does not count this.
    update(["model.embed_tokens.weight"])
    llm.load_weights({QUERY: torch.zeros(48, 48)})
    update(16)
    llm.release_cache(weights=True)
    update(16)
    llm.load_weights(deepcopy(model).merge_and_unload().state_dict())
    assert_runs_as(llm, model)
    llm.load_lora("other", other := with_lora(tiny_model, 5, target_modules=["o_proj"]))
    llm.load_weights(with_lora(tiny_model, 6))
    assert_as(llm, "other", other)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_no_lora_is_added_to_a_merged_adapter(make_llm, tiny_model, tmp_path, settings):
    merged, plain = with_lora(tiny_model, **settings), with_lora(tiny_model, 1)
    plain.save_pretrained(tmp_path)
    llm = make_llm(merged)
    for load in partial(llm.load_lora, "a"), llm.load_weights:
        with pytest.raises(ValueError, match="would be added to it"):
            load(tmp_path)
    llm.load_weights(tiny_model)
    llm.load_lora("a", tmp_path)
    with pytest.raises(ValueError, match="unload those first"):
        llm.load_weights(merged)
    assert_as(llm, "a", plain)


def test_other_spellings_of_an_adapter(make_llm, tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = torch.compile(AutoModelForCausalLM.from_pretrained(tiny_model), backend="eager")
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    (model := get_peft_model(base, config, adapter_name="policy")).save_pretrained(tmp_path)
    llm, folder = make_llm(model), tmp_path / "policy"
    with pytest.raises(ValueError, match=r"did you mean .*policy"):
        llm.load_lora("a", tmp_path)
    llm.load_lora("a", folder)
    rewrite(folder, lambda t: {k.replace(".weight", ".policy.weight"): t[k] for k in t}, WEIGHTS)
    llm.load_lora("b", folder)
    for lora in None, "a", "b":
        assert_as(llm, lora, base._orig_mod)


def test_several_active_adapters_act_as_one(make_llm, tiny_model):
    from peft import LoraConfig

    model = with_lora(tiny_model)
    model.add_adapter("other", LoraConfig(init_lora_weights=False, target_modules=["up_proj"]))
    model.base_model.set_adapter(["default", "other"])
    llm = make_llm(model)
    llm.load_lora("a", model)
    for lora in None, "a":
        assert_as(llm, lora, model)


def test_what_cannot_be_loaded_is_named_and_changes_nothing(make_llm, tiny_model, tmp_path):
    llm, good = make_llm(), with_lora(tiny_model)
    llm.load_lora("a", good)

    def folder(change=dict, **settings):
        good.save_pretrained(path := tmp_path / str(len(list(tmp_path.iterdir()))))
        rewrite(path, change, WEIGHTS)
        configure(path, CONFIG, **settings)
        return path

    def one(rank, value=1.0):
        return {QUERY: Factors(torch.ones(rank, 48), torch.full((48, rank), value))}

    (cut := folder()).joinpath(WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-9])
    (merged := with_lora(tiny_model)).merge_adapter()
    for bad, cause in [
        (with_lora(tiny_model, use_dora=True), "use_dora"),
        (with_lora(tiny_model, modules_to_save=["norm"]), "modules_to_save"),
        (with_lora(tiny_model, target_modules=["lm_head"]), "lm_head"),
        (with_lora(tiny_model, target_modules=["embed_tokens"]), "embed_tokens"),
        (with_lora(saved("odd")), "for another model"),
        (merged, "merged layer"),
        (reference(tiny_model), "not a PEFT model"),
        (tiny_model, f"no {CONFIG}"),
        (Folder("no/folder"), "not a folder"),
        (cut, "cannot read"),
        (folder(init_lora_weights="pissa"), "pissa"),
        (folder(peft_type="IA3"), "IA3"),
        (folder(r=5), "says 5"),
        (folder(rank_pattern={"(": 1}), "cannot read"),
        (folder(lambda t: dict(list(t.items())[1:])), "has no .*lora_A"),
        (folder(lambda t: {k.replace(".1.", ".7."): t[k] for k in t}), r"layers\.7"),
        (one(MAX_LORA_RANK + 1), f"the limit is {MAX_LORA_RANK}"),
        (one(2, torch.nan), "not finite"),
        (3, "must be a folder"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            llm.load_lora("a", bad)
    assert_as(llm, "a", good)
    for name in range(1, MAX_LORAS):
        llm.load_lora(str(name), one(1))
    llm.load_lora("a", one(MAX_LORA_RANK))
    with pytest.raises(ValueError, match="which is the limit"):
        llm.load_lora("b", good)


def test_a_sharded_model_is_gathered(tiny_model, tmp_path):
    script = Path(__file__).parents[1] / "sharded_trainer.py"
    arguments = [sys.executable, script, tiny_model, tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("right") == 2, done.stderr


def test_two_llms_that_run_at_once_keep_their_own_adapters(make_llm, tiny_model, monkeypatch):
    adapted, plain = make_llm(backend="torch"), make_llm(backend="torch")
    adapted.load_lora("a", model := with_lora(tiny_model))
    backend = runner_of(adapted).backend

    def attend(*arguments, attend=backend.attend):
        logprobs(plain)  # A whole pass of the other, within this one's.
        return attend(*arguments)

    monkeypatch.setattr(backend, "attend", attend)
    assert logprobs(adapted, "a") == pytest.approx(logprobs_under(model, TOKENS), abs=1e-3)
