import pytest
import torch
from families import CASES, saved
from tiny import assert_exact, prompt_of, reference_logits, reference_logprobs, save_tiny

from kvfork import SamplingParams


@pytest.mark.parametrize("name", CASES)
def test_the_family_matches_transformers(make_llm, backend, name):
    model = saved(name)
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
@pytest.mark.grid("torch")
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
@pytest.mark.grid("native")
def test_smollm2_at_its_own_dtype(make_llm, smol, backend):
    llm = make_llm(smol, backend=backend)
    assert_no_worse_than_transformers(llm, smol, ["A brick can be used to"], torch.bfloat16)
