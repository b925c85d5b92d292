import pytest
import torch
from architectures import TOLERANCE, build_tiny, fork_error, logprob_error
from by_hand import batch_from, run
from checkpoints import rewrite
from decoder_cases import expected_states
from tiny import assert_exact, prompt_of, runner_of, save_tiny
from transformers import GPT2LMHeadModel

from kvfork import LLM, BeamSearchParams, SamplingParams
from kvfork.scheduler.kinds import Kind

EXACT = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {},
    "vaultgemma": {"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 5},
    "cohere2": {},  # Only some of its layers have a window.
    "olmo2": {},
    "olmoe": {},
    "stablelm": {},  # These two drop extra keyword arguments.
    "nemotron": {},
    "falcon": {},
    "phimoe": {},  # Its window is only in the mask.
    "deepseek_v3": {},  # Its values are narrower than its keys.
    "llama": {"hidden_act": "gelu"},  # These have a setting that their family does not run.
    "gemma3_text": {"hidden_activation": "relu"},
}


@pytest.mark.parametrize("kind", EXACT)
def test_forks_match_transformers(make_llm, backend, kind):
    model = build_tiny(kind, **EXACT[kind])
    llm = make_llm(model, backend=backend, max_batch_tokens=24)
    assert llm.implementation == "transformers"
    assert fork_error(llm, model) < TOLERANCE
    addresses = dict.fromkeys((Kind.FULL, Kind.WINDOW), int)
    batch = batch_from([0] * 5, [(0, 5, 1)], [[2047]], addresses=addresses)
    [states] = run(runner_of(llm), batch, hidden=[0])[1]["hidden"]
    assert (states - expected_states(model, [0] * 5)[-1]).abs().max() < TOLERANCE


def test_distilgpt2(make_llm):
    name = "distilbert/distilgpt2"
    llm = make_llm(name, num_blocks=64)
    params = SamplingParams(n=3, max_tokens=16, seed=0)
    assert_exact(name, llm.generate("A brick can be used to hold a door, or to", params)[0])


@pytest.mark.parametrize("kind", ["vaultgemma", "olmoe"])
def test_from_a_folder_with_beams_and_the_prefix_cache(make_llm, tmp_path, kind):
    model, prompt = build_tiny(kind), prompt_of(40)
    model.save_pretrained(tmp_path)
    llm = make_llm(tmp_path)
    expected = model.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=8
    )
    for _ in range(2):
        [result] = llm.beam_search(prompt, BeamSearchParams(beam_width=3, max_tokens=8))
        assert [prompt + output.token_ids for output in result.outputs] == expected.tolist()
    assert llm.stats().prefix_hit_tokens >= 32


def test_scoring_more_rows_than_one_round_of_logits(make_llm):
    model, tokens = build_tiny("vaultgemma"), prompt_of(150)
    llm = make_llm(model, max_batch_tokens=100)
    [logprobs] = llm.logprobs(llm.branch(tokens[:5]), [tokens[5:]])
    assert logprob_error(model, tokens, logprobs) < TOLERANCE


def test_a_16_bit_model_has_a_16_bit_cache(make_llm, backend):
    model = build_tiny("vaultgemma").bfloat16()
    llm = make_llm(model, backend=backend, num_blocks=None, kv_memory="1MiB")
    assert llm.stats().blocks_total == 2**20 // (2 * 4 * 2 * 16 * 16 * 2)
    assert fork_error(llm, model.float()) < 0.05


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama4_text", {}, "chunked_attention"),
        ("llama4_text", {"layer_types": ["full_attention"] * 4, "floor_scale": 100}, "positions"),
        ("mamba", {}, "mamba"),
        ("lfm2_moe", {"routed_scaling_factor": -1.0}, "routed_scaling_factor.* conv"),
        ("olmo_hybrid", {}, "olmo_hybrid.* linear_attention"),
        ("granite_swa", {}, "sinks"),
        ("qwen3_5_text", {"hidden_act": "relu"}, "hidden_act 'relu'.* linear_attention"),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default", "novel": 1}}, "novel.* sinks"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("bart", {}, "bart"),
        ("moshi", {}, "sliding_window is applied by its cache"),
        ("bert", {"is_decoder": False}, "neither causal"),
    ],
)
def test_what_is_not_exact_is_refused_by_name(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(build_tiny(kind, **settings), num_blocks=8)


def test_an_unknown_model_that_mixes_tokens_is_caught():
    class Shifted(GPT2LMHeadModel):
        def forward(self, input_ids, **arguments):
            embeds = self.transformer.wte(input_ids)
            return super().forward(inputs_embeds=embeds + 0.1 * embeds.cumsum(1), **arguments)

    Shifted._can_set_attn_implementation_cached_value = True
    with pytest.raises(ValueError, match="does not match its own forward"):
        LLM(Shifted(build_tiny("gpt2").config), num_blocks=8)


def test_a_checkpoint_with_a_missing_or_misshapen_tensor(tmp_path):
    save_tiny(tmp_path, "olmo2")
    rewrite(tmp_path, lambda tensors: tensors | {"model.norm.weight": torch.ones(3)})
    with pytest.raises(ValueError, match=r"model\.norm\.weight has shape \(3,\)"):
        LLM(tmp_path)
    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "model.norm" not in k})
    with pytest.raises(ValueError, match=r"no tensor model\.norm"):
        LLM(tmp_path)


def test_a_checkpoint_in_pytorchs_format(make_llm, tmp_path):
    model = build_tiny("opt")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert fork_error(make_llm(tmp_path), model) < TOLERANCE
