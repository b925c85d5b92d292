"""An int8 cache in a PyTorch tensor, against dense attention on what its records hold."""

from dataclasses import replace

import numpy as np
import torch
from attention_cases import batch_of, dense, shape_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.torch.int8_cache import signs
from kvfork.scheduler.kinds import Kind


def int8_shape(*arguments):
    return replace(shape_of(*arguments), quantised=True)


def rotation(size):
    """By Hadamard's formula: an entry is -1 to the number of bits that its indices share."""
    blocks = [
        torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(n)] for i in range(n)])
        for n in (1 << bit for bit in range(9, -1, -1))
        if size & n
    ]
    return signs(size)[:, None] * torch.block_diag(*(b.double() / len(b) ** 0.5 for b in blocks))


def held(backend, table, length):
    """The last layer's codes [2, token, head, value], keys first, and their scales."""
    cache, positions = backend.shape.layers[-1], np.arange(length, dtype=np.int32)
    blocks, offsets = np.divmod(positions, backend.shape.block_size)
    records = torch.from_numpy(backend.read(Kind.FULL, np.int32(table)[blocks], offsets))
    count = cache.kv_heads * cache.head_size
    codes, scales = records[:, -2 * count - 4 * cache.kv_heads :].tensor_split([2 * count], 1)
    codes = codes.view(torch.int8).reshape(length, 2, cache.kv_heads, -1).transpose(0, 1)
    scales = scales.flatten().clone().view(torch.bfloat16).view(length, -1, 2, 1)
    return codes.double(), scales.permute(2, 0, 1, 3).double()


def check_fork(make_backend, size, kv_heads, block_size, dtype, params, tolerance):
    """A prompt, and then three samples of it, of which one has a chunk. Returns all results."""
    shared, counts, group = 45, [1, 7, 1], 3
    whole, each = shared // block_size, 8 // block_size + 2
    backend = make_backend(int8_shape(2, kv_heads, size, whole + 3 * each, block_size, dtype))
    backend.cache.fill_(torch.nan)
    assert backend.cache.nbytes == backend.shape.bytes.pool(backend.shape.num_blocks)
    tables = [[*range(whole)[::-1], *range(whole + i, whole + 3 * each, 3)] for i in range(3)]
    heads, turn = [kv_heads * group, kv_heads, kv_heads], rotation(size)
    rows = torch.randn(shared + sum(counts), sum(heads), size, generator=torch.manual_seed(0))
    rows[:, heads[0] :] *= 0.3 + torch.rand(len(rows), 2 * kv_heads, 1)  # Each has its own scale.
    rows[2, heads[0] :] = 0
    prompt, *own = rows.to(dtype).split([shared, *counts])

    def attend(chunks, rows):
        backend.prepare(batch_of(chunks, block_size))
        return backend.attend(1, *rows.to(backend.device).split(heads, 1), params).cpu()

    first = attend([(tables[0], 0, shared)], prompt)
    backend.copy_blocks([(Kind.FULL, whole, whole + i) for i in (1, 2)])
    chunks = [(table, shared, shared + n) for table, n in zip(tables, counts, strict=True)]
    later = attend(chunks, torch.cat(own))
    for table, some, found in zip(tables, own, later.split(counts), strict=True):
        q, k, v = torch.cat([prompt, some]).double().split(heads, 1)
        codes, scales = held(backend, table, len(q))
        exact = torch.stack([k @ turn, v])
        assert ((codes * scales - exact).abs() <= 0.501 * scales).all()
        assert (codes.abs().amax(3)[exact.any(3)] >= 126).all()
        k, v = codes * scales
        expected = dense(q, k @ turn.T, v, params)
        found = torch.cat([first, found]).float()
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    decoded = attend([(tables[1], shared + 6, shared + 7)], own[1][-1:])
    return torch.cat([first, later]), decoded[0], later[7]


def outlier_error(make_backend, dtype):
    """The relative error where, as in Qwen2.5, a bias makes one dimension of every key huge."""
    backend, params = make_backend(int8_shape(1, 1, 128, 4, 16, dtype)), AttentionParams(128**-0.5)
    q, k, v = torch.randn(3, 64, 1, 128, generator=torch.manual_seed(0))
    k[..., 61] += 300
    q[..., 61] = 1
    q, k, v = (x.to(dtype) for x in (q, k, v))
    backend.prepare(batch_of([(range(4), 0, 64)], 16))
    found = backend.attend(0, *(x.to(backend.device) for x in (q, k, v)), params).cpu()
    expected = dense(q, k, v, params)
    return float((found - expected).norm() / expected.norm())
