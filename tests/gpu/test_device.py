"""What the engine does on any device but a CPU, with the meta device standing in for a GPU."""

import math
from functools import partial

import by_hand
import numpy as np
import pytest
import torch
from attention_cases import shape_of
from decoder_cases import Line, Tree, pieces_of
from families import BEYOND_LLAMA, saved
from measure_cases import check_measures
from tiny import assert_exact, prompt_of

from kvfork import SamplingParams
from kvfork.backends.batch import Step
from kvfork.backends.choice import choose_platform
from kvfork.backends.cpu.backend import NativeBackend, instruction_sets
from kvfork.backends.layout import CacheShape
from kvfork.backends.sizing import free_memory_on
from kvfork.backends.torch import sampler, tensor_cache
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.torch.platform import TorchPlatform
from kvfork.backends.triton import interpreter, sampling
from kvfork.backends.triton.backend import TritonBackend
from kvfork.compat.vllm.arguments import pool_within
from kvfork.models.cache import KeysValues
from kvfork.sampling.metadata import SamplingMetadata
from kvfork.scheduler.kinds import Kind
from kvfork.structured.masks import mask_of

SHAPE = shape_of(2, 2, 12, 8, 16, torch.bfloat16)


def mixed_metadata(count, rows, vocab, left_out=()):
    """With a random number and earlier tokens for each."""
    rng = np.random.default_rng(0)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def mask():
        return mask_of(rng.choice(vocab, min(vocab, one_of(1, 5, 60, 600)), replace=False), vocab)

    def edits():
        return {
            "bias": one_of(None, np.float32(rng.normal(0, 1, vocab + -vocab % 32))),
            "allowed": one_of(None, mask()), "unbanned": one_of(None, ~mask_of([1, 2], vocab)),
            "min_position": one_of(0, 9), "presence_penalty": one_of(0, 1.5),
            "frequency_penalty": one_of(0, -0.7),
        } | one_of({}, {"repetition_penalty": 1.7, "seen": mask()})  # fmt: skip

    metadata = [
        SamplingMetadata(
            row=i * rows // count, temperature=one_of(0, 0.6, 1.4), top_k=one_of(0, 0, 1, 30),
            top_p=one_of(1, 1, 0.3, 0.9), min_p=one_of(0, 0, 0.05), min_p_first=i % 3 == 0,
            top_logprobs=one_of(0, 3, 20) * ("top" not in left_out), raw=one_of(True, False),
            token=one_of(-1, -1, -1, 7), **{} if "edits" in left_out else edits(),
        )
        for i in range(count)
    ]  # fmt: skip
    return metadata, rng.random(count), rng.integers(vocab, size=(count, 300)).tolist()


@pytest.fixture(params=[TorchBackend, TritonBackend])
def sample(request, device, monkeypatch):
    monkeypatch.setattr(sampler, "CPU_LOGITS", 100 * 700)
    monkeypatch.setattr(sampling, "LOGIT_TILE", 512)
    backend = request.param(SHAPE, device)
    return partial(by_hand.sample, backend)


@pytest.mark.parametrize("left_out", [(), ("top",), ("top", "edits")], ids=str)
def test_a_batch_of_unlike_samples_matches_the_native_sampler(sample, device, left_out):
    """Logits of 16 bits have many ties. The interpreter is too slow for many samples."""
    dtype = torch.bfloat16 if "edits" in left_out else torch.float32
    logits = (torch.randn(20, 700, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)
    logits[3, 5], logits[4, 6], logits[5], logits[6, 10:] = math.nan, math.inf, -math.inf, -math.inf
    wanted = mixed_metadata(60 if device.type == "cpu" else 400, 20, 700, left_out)
    if not instruction_sets():
        pytest.skip("the native kernels are not built")
    expected = by_hand.sample(NativeBackend(SHAPE, "plain"), logits.float(), *wanted)
    for found, (token, logprob, top) in zip(sample(logits, *wanted), expected, strict=True):
        assert found[1] == pytest.approx(logprob, abs=1e-4, nan_ok=True)
        if math.isnan(logprob):
            continue
        assert found[0] == token
        assert found[2] == [(token, pytest.approx(logprob, abs=1e-4)) for token, logprob in top]


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels are not built")
@pytest.mark.parametrize("crowded", [0, 2, 9])
def test_cut_offs_find_likely_tokens_that_share_a_place_in_their_tiles(device, crowded):
    """The search for a floor starts from the likeliest token at each place."""
    logits = torch.randn(1, 10 * sampling.LOGIT_TILE, generator=torch.Generator().manual_seed(0))
    logits[0, 1000:1030] += 12
    logits[0, 7 :: sampling.LOGIT_TILE][: crowded + 1] += 14
    cuts = [{"top_k": 12}, {"top_p": 0.9}, {"top_k": 25, "top_p": 0.99}]
    metadata = [SamplingMetadata(temperature=1, raw=False, **one) for one in cuts]
    expected = by_hand.sample(NativeBackend(SHAPE, "plain"), logits, metadata, 0.99)
    found = by_hand.sample(TritonBackend(SHAPE, device), logits, metadata, 0.99)
    assert [one[:2] for one in found] == [pytest.approx(one[:2], abs=1e-4) for one in expected]


def test_both_logprobs_entropy_and_confidence(sample):
    check_measures(sample, 700)


@pytest.mark.parametrize(("uniform", "token"), [(0, 300), (1 - 2**-53, 600)])
def test_the_ends_of_the_range_draw_tokens_that_have_weight(sample, uniform, token):
    logits = torch.full((1, 1000), -math.inf)
    logits[0, 300:601] = 0.3
    assert (
        sample(logits, [SamplingMetadata(temperature=1, top_k=5, top_p=0.5)], uniform)[0][0]
        == token
    )


@pytest.mark.parametrize("name", ["llama2", "gemma4", "qwen3_5", "lfm2"])
def test_a_step_is_queued_without_reading_anything_back(name):
    """Meta tensors have no values, so whatever would wait for a GPU raises on them."""
    tree = Tree(TorchPlatform(torch.device("meta")), name, dtype=torch.bfloat16)
    tree.runner.model.load(pieces_of(name, tree.spec))
    chunks = [(Line([5] * 6, [0, 1]), 5, 1), (Line([5] * 6, [0, 2]), 5, 1)]
    chunks.append((Line([5] * 9, [3, 4, 5]), 0, 1))
    batch = tree.batch(chunks, [(1, 0, 1), (1, 0, 2), (4, 3, 3), (5, 3, 4)])
    metadata, _, histories = mixed_metadata(50, 3, tree.spec.vocab)
    metadata[0] = metadata[0]._replace(measures=7)
    step = Step([(Kind.FULL, 1, 2)], batch, by_hand.sampling_of(metadata, histories))
    results = tree.runner.launch(step).results
    assert [(result.shape, result.is_meta) for result in results] == [((50, 23, 2), True)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("name", BEYOND_LLAMA)
@pytest.mark.parametrize("backend", ["torch", "triton", "triton-graphs"])
def test_each_family_matches_transformers_on_a_gpu(make_llm, device, backend, name):
    llm = make_llm(saved(name), backend=backend, device=device, max_batch_tokens=100)
    params = SamplingParams(n=3, max_tokens=24, seed=0, ignore_eos=True)
    for result in llm.generate([prompt_of(300), prompt_of(5)], params):
        assert_exact(saved(name), result)


@pytest.mark.parametrize("limit", [1, 200, 1 << 30])
@pytest.mark.parametrize("first_window", [0, 6])
def test_copies_happen_as_if_in_order(device, monkeypatch, limit, first_window):
    """Both kinds have slots of one size here, so equal numbers are the same memory."""
    monkeypatch.setattr(tensor_cache, "COPIED_BYTES", limit)
    shape = CacheShape((KeysValues(1, 4), KeysValues(1, 4, 9)), 6, 2, torch.float32)
    backend, expected = TorchBackend(shape, device), list(range(12))
    slots = backend.cache.view(12, -1)
    slots[:] = torch.arange(12)[:, None]
    copies = []
    for source, target in (0, 1), (1, 2), (3, 0), (4, 1), (0, 5):
        copies += [(Kind.FULL, source, target)]
        copies += [(Kind.WINDOW, first_window + target, first_window + 5 - source)]
    for _, source, target in copies:
        expected[target] = expected[source]
    backend.copy_blocks(copies)
    assert (slots.cpu() == torch.tensor(expected)[:, None]).all()


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(interpreter, "INTERPRETED", False)
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "get_device_capability": lambda device: [(7, 5), (9, 0)][device.index],
        "mem_get_info": lambda device: (1000 + device.index, 5000),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)


@pytest.mark.usefixtures("two_gpus")
def test_the_choice_of_gpu_and_backend():
    chosen = choose_platform("auto", "auto", None)
    assert chosen == TorchPlatform(torch.device("cuda:1"))
    assert free_memory_on(chosen.device) == 1001
    assert free_memory_on(choose_platform("cuda:0", "auto", None).device) == 1000
    assert choose_platform("cuda", "triton-graphs", None).graphs
    for device, backend, message in [
        ("cuda:2", "auto", "last GPU here is cuda:1"),
        ("cuda:-1", "auto", "device must be"),
        ("cuda", "native", "does not run on a GPU"),
        ("cuda:0", "triton", "not 7.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            choose_platform(device, backend, None)


@pytest.mark.usefixtures("two_gpus")
def test_a_vllm_script_that_shares_its_gpu_gets_a_small_pool():
    assert pool_within({"gpu_memory_utilization": 0.4}, {}) == 1000
    assert pool_within({"gpu_memory_utilization": 0.9}, {}) is None
    assert pool_within({"gpu_memory_utilization": 0.4}, {"device": "cpu"}) is None


@pytest.mark.usefixtures("two_gpus")
def test_a_native_backend_means_the_cpu(isa):
    assert choose_platform("auto", f"native-{isa}", None).device.type == "cpu"


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="finds no CUDA GPU"):
        choose_platform("cuda", "auto", None)
