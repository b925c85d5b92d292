"""Attention on a cache of int16 or int8, with the inputs that come nearest to overflowing a sum."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_cases import batch_of, check_random_tree, dense, shape_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.cpu.backend import NativeBackend, instruction_sets
from kvfork.scheduler.kinds import Kind

CACHES = [(isa, True) for isa in instruction_sets()]
CACHES += [(isa, False) for isa in instruction_sets() if isa in ("avx2", "avx512-vnni")]
OCTAVE = 2 ** np.linspace(0, 1, 17)  # Some scales are powers of two, so the worst size is unknown.


class Attention:
    def __init__(self, isa, quantised):
        self.isa, self.quantised = isa, quantised
        self.tolerance = 2e-2 if quantised else 5e-4  # For values of about 1.

    def backend(self, shape):
        return NativeBackend(replace(shape, quantised=self.quantised), self.isa, 2)

    def __call__(self, q, k, v, params, start=0, backend=None):
        """Of the rows from `start` on, after a step for the earlier ones."""
        backend = backend or self.backend(shape_of(1, *k.shape[1:], 32, 16, torch.bfloat16))
        for first, end in [(0, start)] * bool(start) + [(start, len(q))]:
            backend.prepare(batch_of([(range(32), first, end)], 16))
            out = backend.attend(0, q[first:end], k[first:end], v[first:end], params)
        return out


@pytest.fixture(params=CACHES, ids=lambda cache: f"{cache[0]}-int{8 if cache[1] else 16}")
def attention(request):
    return Attention(*request.param)


def normal(*shape):
    return torch.randn(shape, generator=torch.manual_seed(0))


@pytest.mark.parametrize("seed", range(6))
def test_it_is_dense_attention(attention, seed):
    check_random_tree(attention.backend, seed, torch.bfloat16, 6 * attention.tolerance)


@pytest.mark.parametrize("size", [1, 8, 16, 64, 512])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_key_along_its_query_does_not_overflow(attention, size, sign):
    q = torch.tensor(OCTAVE).float()[None, :, None].expand(12, -1, size).contiguous()
    k, v = sign * q, normal(*q.shape)
    k[1::2] = 0
    params = AttentionParams(1 / size)
    for start in (0, 11):  # Many rows and one row have different products.
        found = attention(q, k, v, params, start)
        assert (found - dense(q[start:], k, v, params)).abs().max() < 2 * attention.tolerance


@pytest.mark.parametrize("keys", [1, 7, 8, 9, 256, 300])
@pytest.mark.parametrize("size", [1e-20, 16383 / 8192, -127 / 64, 1e30])
def test_equal_weights_on_the_largest_values_do_not_overflow(attention, keys, size):
    v = torch.tensor(OCTAVE * size).float()[None, :, None].expand(keys, -1, 16).contiguous()
    for start in (0, keys - 1):
        found = attention(torch.zeros_like(v), normal(*v.shape), v, AttentionParams(1), start)
        assert (found / v[start:] - 1).abs().max() < 4 * min(attention.tolerance, 2e-3)


def test_an_outlier_takes_no_precision_from_other_tokens(attention):
    (q, k, v), params = normal(3, 70, 2, 64), AttentionParams(0.125)
    q[:, :, 0], k[3, :, 0], v[3] = 1, -1e6, 1e6  # No query gives that token any weight.
    k[5] = v[6] = q[2] = 0
    v[7] *= 1e-6
    error = attention(q, k, v, params) - dense(q, k, v, params)
    assert error.abs().max() < 2 * attention.tolerance


def test_huge_scores_choose_one_value(attention):
    k, v = normal(2, 40, 1, 64)
    found = attention(k * 1e15, k * 1e15, v, AttentionParams(1))
    assert (found - v).abs().max() < attention.tolerance


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("part", range(3))
def test_what_is_not_finite_shows_in_just_the_rows_that_see_it(attention, part, bad):
    qkv, params = normal(3, 60, 1, 24), AttentionParams(0.2, window=9)
    expected = attention(*qkv, params)
    qkv[part, 21, 0, 5] = bad
    found, seen = attention(*qkv, params), torch.zeros(60, dtype=torch.bool)
    seen[21 : 30 if part else 22] = True
    assert not found[seen].isfinite().any()
    assert torch.equal(found[~seen], expected[~seen])


def test_unwritten_tokens_may_hold_any_bits(attention):
    (q, k, v), params = normal(3, 37, 1, 32), AttentionParams(0.2)
    q, backend = q.repeat(1, 12, 1), attention.backend(shape_of(1, 1, 32, 32, 16, torch.float16))
    at, width = np.arange(48, dtype=np.int32), backend.record_bytes(Kind.FULL)
    noise = np.random.default_rng(0).choice(np.uint8([127, 128, 255]), (48, width))
    backend.write(Kind.FULL, at // 16, at % 16, noise)
    assert torch.equal(attention(q, k, v, params, 33, backend), attention(q, k, v, params)[33:])
