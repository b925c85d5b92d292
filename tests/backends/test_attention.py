from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from attention_cases import batch_of, check_random_tree, shape_of
from by_hand import batch_from, sample, sampling_of
from measure_cases import check_measures
from tables import runs_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.cpu.backend import NativeBackend
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch.backend import TorchBackend
from kvfork.backends.torch.key_runs import key_runs
from kvfork.models.cache import KeysValues, State
from kvfork.sampling.metadata import SamplingMetadata
from kvfork.scheduler.kinds import Kind

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPE = shape_of(1, 1, 16, 64, 16, torch.float32)


@pytest.mark.parametrize("seed", range(18))
def test_native_attention_is_dense_attention(isa, seed):
    dtype = DTYPES[seed % 3]
    words = dtype != torch.float32 and isa in ("avx2", "avx512-vnni", "avx512-bf16")
    tolerance = 2e-2 if (isa, dtype) == ("avx512-bf16", torch.bfloat16) else 2e-3 if words else 3e-5
    check_random_tree(lambda s: NativeBackend(s, isa, 3), seed, dtype, tolerance)


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.slow
def test_torch_attention_is_dense_attention(seed):
    check_random_tree(lambda s: TorchBackend(s, torch.device("cpu")), seed, DTYPES[seed % 3], 3e-5)


def test_each_shared_block_is_read_once_at_every_depth(isa):
    tables = [[*range(20), 20 + i // 4, 30 + i // 2, 40 + i] for i in (5, 0, 3, 6, 1, 4, 7, 2)]
    batch = batch_of([(table, 367, 368) for table in [*tables, list(range(50, 64)) * 2]], 16)
    distinct = (20 + 2 + 4 + 8 + 23) * 16
    runs = key_runs(batch, 16, Kind.FULL)
    assert (runs.stops - runs.starts).sum() == distinct
    native = NativeBackend(SHAPE, isa, 1)
    attention = native.kernels.Attention(native.threads, native.convert(batch))
    assert attention.keys_read(layer=0, heads=1) == distinct
    assert attention.keys_read(layer=0, heads=1, window=64) == (1 + 2 + 4 + 8 + 4) * 16


def test_three_key_value_heads_give_32_threads_work(isa):
    native = NativeBackend(shape_of(1, 3, 64, 256, 16, torch.bfloat16), isa, 32)
    batch = native.convert(batch_of([([*range(128), 128 + i], 2048, 2049) for i in range(32)], 16))
    assert native.kernels.Attention(native.threads, batch).tasks(layer=0, heads=9) >= 64


def test_copies_of_two_kinds_over_the_same_memory_keep_their_order(isa):
    """Block 2 is saved, buried under a state, and brought back."""
    shape = CacheShape((KeysValues(4, 128), State(1 << 14)), 6, 16, torch.float32)
    assert shape.bytes.state == shape.bytes.block
    native = NativeBackend(shape, isa, 3)
    q, k, v = torch.randn(3, 16, 4, 128, generator=torch.manual_seed(0))

    def attend(start):
        batch = batch_of([([2], start, 16)], 16)
        native.prepare(replace(batch, segments=np.int32([(16 - start, 7, 7)])))
        return native.attend(0, q[start:], k[start:], v[start:], AttentionParams(0.1))[-1]

    expected = attend(0)
    native.copy_blocks([(Kind.FULL, 2, 1), (Kind.STATE, 5, 2), (Kind.FULL, 1, 2)])
    assert torch.equal(attend(15), expected)
    native.copy_blocks([(Kind.STATE, 5, 2)])
    assert not torch.equal(attend(15), expected)


def test_the_kernels_check_what_they_are_handed(isa):
    native, x = NativeBackend(SHAPE, isa), torch.zeros(1, 1, 16)
    good = batch_of([([0], 0, 1)], 16)
    native.prepare(good)

    def convert(chunk, table, **runs):
        batch = batch_from(good.tokens, [chunk], [table])
        runs = {name: np.int32(value) for name, value in runs.items()}
        return native.convert(replace(batch, runs=replace(batch.runs, **runs)))

    def with_field(name, value):
        slots = native.slot_tables(10)
        records = slots.update(sampling_of([SamplingMetadata()]))
        records[name] = value
        native.sample(torch.zeros(1, 10), records, slots)

    for call, message in [
        (lambda: convert((0, 1, 1), [64]), "address"),
        (lambda: convert((0, 1, 1), [-1]), "address"),
        (lambda: convert((16, 1, 1), [0]), "do not match its tokens"),
        (lambda: convert((0, 1, 1), [0, 1]), "do not match its tokens"),
        (lambda: convert((0, 1, 1), [0], holders=[1]), "no chunk"),
        (lambda: convert((0, 1, 1), [0], holders=[]), "no chunk"),
        (lambda: native.convert(replace(good, runs=runs_of([[0], [0]]))), "no chunk"),
        (lambda: convert((-1, 1, 1), [0]), "positions"),
        (lambda: convert((5, 2**31 - 1, 1), [0]), "positions"),
        (lambda: convert((0, 1, 2), [0]), "outputs"),
        (lambda: native.copy_blocks([(Kind.FULL, 0, 64)]), "address"),
        (lambda: native.copy_blocks([(Kind.STATE, 0, 1)]), "address"),
        (lambda: native.attend(1, x, x, x, AttentionParams(1)), "layer"),
        (lambda: native.attend(0, x, x[..., :8], x, AttentionParams(1)), "shape"),
        (lambda: with_field("row", 1), "row"),
        (lambda: with_field("token", 10), "vocabulary"),
        *[
            (partial(with_field, name, 1), "outside its table")
            for name in ("bias", "counts", "seen")
        ],
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("seed", range(6))
def test_the_samplers_agree_on_a_large_vocabulary(isa, seed):
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(0, [[0.5], [3], [30]], (3, 50_003))).float()
    logits = logits.round(decimals=1) if seed % 2 else logits  # Ties.
    metadata = [
        SamplingMetadata(row=row, temperature=0.8, top_k=top_k, top_p=top_p, raw=False)
        for row in range(3)
        for top_k, top_p in [(0, 1), (0, 0.3), (0, 0.95), (50, 0.95), (5000, 1), (5000, 0.5)]
    ]
    portable, uniforms = TorchBackend(SHAPE, torch.device("cpu")), rng.random(len(metadata))
    sampled = sample(NativeBackend(SHAPE, isa), logits, metadata, uniforms)
    scored = [one._replace(token=token[0]) for one, token in zip(metadata, sampled, strict=True)]
    expected = [logprob for _, logprob, _ in sample(portable, logits, scored)]
    assert [logprob for _, logprob, _ in sampled] == pytest.approx(expected, abs=1e-3)
    drawn = [token for token, _, _ in sample(portable, logits, metadata, uniforms)]
    assert [token for token, _, _ in sampled] == pytest.approx(drawn, abs=20)


def test_each_native_sampler_measures(isa):
    check_measures(partial(sample, NativeBackend(SHAPE, isa)), 50_003)


def test_the_torch_sampler_measures():
    check_measures(partial(sample, TorchBackend(SHAPE, torch.device("cpu"))), 200_003)


@pytest.mark.parametrize("top_p", [1, 0.9999999])
def test_the_highest_temperature_draws_evenly_from_the_tokens_that_are_left(isa, top_p):
    logits = torch.tensor([[3.0, -np.inf, 0.0, -7.0, 1.0]])
    metadata = [SamplingMetadata(temperature=1e6, top_p=top_p, raw=False)] * 4
    sampled = sample(NativeBackend(SHAPE, isa), logits, metadata, (0.1, 0.4, 0.6, 0.9))
    quarter = pytest.approx(np.log(1 / 4), abs=1e-4)
    assert [token[:2] for token in sampled] == [(token, quarter) for token in (0, 2, 3, 4)]
