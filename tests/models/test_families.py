import pytest
import torch
from tiny import assert_exact, prompt_of, reference_logits, reference_logprobs, save_tiny

from kvfork import SamplingParams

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
        head = 12 if backend == "torch" else 16  # The kernels pad it.
        assert llm.stats().blocks_total == 3 * 2**20 // (2 * 2 * 2 * head * 16 * 2)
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_smollm2_at_its_own_dtype(make_llm, smol, backend):
    llm = make_llm(smol, backend=backend)
    assert_no_worse_than_transformers(llm, smol, ["A brick can be used to"], torch.bfloat16)
