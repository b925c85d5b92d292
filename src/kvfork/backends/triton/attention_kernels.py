"""Paged attention in Triton. `tiling.py` explains the arrays and the words.

How much there is to do is read from `counts`, never from an argument, so that a CUDA graph can
replay these kernels on any step that fits its buffers.
"""

import triton
import triton.language as tl

from kvfork.backends.triton import tiling
from kvfork.backends.triton.interpreter import max_of, min_of, product, sum_of

TASK_FIELDS = tl.constexpr(tiling.TASK_FIELDS)
LOG2_E = tl.constexpr(1.4426950408889634)
# Below any score, but finite, so that a query which has seen no key yet merges without a NaN.
FLOOR = tl.constexpr(-1e30)
MERGED = tl.constexpr(4)  # Partials that are fetched together.


@triton.jit
def write(
    k, v, keys, values, counts, addresses, positions, k_stride, v_stride,
    block_size: tl.constexpr, address_stride: tl.constexpr,
    kv_heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Store the step's keys and values."""
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    row, column = index // kv_heads, tl.arange(0, padded)[None, :]
    live = row < tl.load(counts)
    address = tl.load(addresses + row, live, 0).to(tl.int64)
    token = tl.load(positions + row, live, 0) % block_size
    row, source = row.to(tl.int64)[:, None], (index % kv_heads)[:, None] * size + column
    k, v = k + row * k_stride + source, v + row * v_stride + source
    target = (address * address_stride + (token * kv_heads + index % kv_heads) * size)[
        :, None
    ] + column
    mask = live[:, None] & (column < size)
    tl.store(keys + target, tl.load(k, mask, 0.0).to(keys.dtype.element_ty), mask)
    tl.store(values + target, tl.load(v, mask, 0.0).to(keys.dtype.element_ty), mask)


@triton.jit
def _scan(
    top, weight, total, queries, position, keys, values, table, start, stop, scale,
    masked: tl.constexpr, window: tl.constexpr, softcap: tl.constexpr, block_size: tl.constexpr,
    address_stride: tl.constexpr, stride: tl.constexpr, size: tl.constexpr, padded: tl.constexpr,
    key_tile: tl.constexpr,
):  # fmt: skip
    """Take in one head's keys. Unless `masked`, they are whole tiles that every query sees."""
    column = tl.arange(0, padded)[None, :]
    for first in range(start, stop, key_tile):
        at = first + tl.arange(0, key_tile)
        # What lies beyond may be NaN, and 0 x NaN is NaN, so the last key is read again.
        held = tl.minimum(at, stop - 1) if masked else at
        address = tl.load(table + held // block_size).to(tl.int64)
        cached = (address * address_stride + held % block_size * stride)[:, None] + column
        k = tl.load(keys + cached, column < size, 0.0)
        scores = product(queries, tl.trans(k), None)
        if softcap is not None:  # tanh, which the interpreter lacks.
            fall = tl.exp2(tl.abs(scores * scale) * (-2 * LOG2_E / softcap))
            capped = (1 - fall) / (1 + fall) * (softcap * LOG2_E)
            scores = tl.where(scores * scale < 0, -capped, capped)
        else:
            scores = scores * (scale * LOG2_E)
        if masked:
            seen = at[None, :] <= tl.minimum(position, stop - 1)[:, None]
            if window is not None:
                seen = seen & (at[None, :] > (position - window)[:, None])
            scores = tl.where(seen, scores, float("-inf"))

        new_top = tl.maximum(top, max_of(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        v = tl.load(values + cached, column < size, 0.0)
        total = product(shares.to(v.dtype), v, total * fade[:, None])
        weight = weight * fade + sum_of(shares, 1)
        top = new_top
    return top, weight, total


@triton.jit
def attend(
    q, keys, values, totals, tops, weights, counts, tasks, rows, places, positions, tables, scale,
    q_stride, kind: tl.constexpr, window: tl.constexpr, softcap: tl.constexpr,
    block_size: tl.constexpr, address_stride: tl.constexpr, kv_heads: tl.constexpr,
    group: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
    key_tile: tl.constexpr, split: tl.constexpr,
):  # fmt: skip
    """Compute the partials of `counts[kind]` tasks: largest score, sum of weights, weighted sum."""
    column = tl.arange(0, padded)[None, :]
    for job in range(tl.program_id(0), tl.load(counts + kind) * kv_heads, tl.num_programs(0)):
        task, kv_head = tasks + job // kv_heads * TASK_FIELDS, job % kv_heads
        query, end = tl.load(task) + tl.arange(0, tile), tl.load(task + 1)
        table, start, stop = tables + tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)
        live = query < end
        query = tl.minimum(query, end - 1)  # Padding repeats the last query, and is not stored.
        partial, head = query // group, kv_head * group + query % group
        row = tl.load(rows + partial)
        position = tl.load(positions + row)
        source = (row.to(tl.int64) * q_stride + head * size)[:, None] + column
        queries = tl.load(q + source, column < size, 0.0).to(keys.dtype.element_ty)

        stop = tl.minimum(stop, max_of(position, 0) + 1)
        if window is not None:
            start = tl.maximum(start, min_of(position, 0) - (window - 1))
        top = tl.full([tile], FLOOR, tl.float32)
        weight = tl.full([tile], 0.0, tl.float32)
        total = tl.full([tile, padded], 0.0, tl.float32)
        its_keys, its_values = keys + kv_head * size, values + kv_head * size
        if split and window is None:
            seen_by_all = tl.maximum(0, tl.minimum(stop, min_of(position, 0) + 1) - start)
            middle = start + seen_by_all // key_tile * key_tile
            top, weight, total = _scan(
                top, weight, total, queries, position, its_keys, its_values, table, start, middle,
                scale, False, window, softcap, block_size, address_stride, kv_heads * size, size,
                padded, key_tile,
            )  # fmt: skip
            start = middle
        top, weight, total = _scan(
            top, weight, total, queries, position, its_keys, its_values, table, start, stop,
            scale, True, window, softcap, block_size, address_stride, kv_heads * size, size, padded,
            key_tile,
        )  # fmt: skip

        target = tl.load(places + partial).to(tl.int64) * (kv_heads * group) + head
        tl.store(tops + target, top, live)
        tl.store(weights + target, weight, live)
        tl.store(totals + target[:, None] * size + column, total, live[:, None] & (column < size))


@triton.jit(do_not_specialize=["out_rows"])
def merge(
    out, totals, tops, weights, sinks, counts, bounds, out_rows,
    heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Join each row's partials by log-sum-exp. Rows of padding get zeros."""
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    row, column = index // heads, tl.arange(0, padded)[None, :]
    live = row < tl.load(counts)
    first = tl.load(bounds + row, live, 0)
    count = tl.load(bounds + row + 1, live, 0) - first

    if sinks is not None:  # A sink is a partial with no value.
        top = tl.load(sinks + (index % heads)[:, None]) * LOG2_E
        weight = tl.full([tile, 1], 1.0, tl.float32)
    else:
        top = tl.full([tile, 1], FLOOR, tl.float32)
        weight = tl.full([tile, 1], 0.0, tl.float32)
    total = tl.full([tile, padded], 0.0, tl.float32)
    for some in range(0, max_of(count, 0), MERGED):
        for one in tl.static_range(MERGED):
            nth = some + one
            source, there = (first + nth).to(tl.int64) * heads + index % heads, nth < count
            its_top = tl.load(tops + source[:, None], there[:, None], FLOOR)
            new_top = tl.maximum(top, its_top)
            fade, share = tl.exp2(top - new_top), tl.exp2(its_top - new_top)
            weight = weight * fade + tl.load(weights + source[:, None], there[:, None], 0.0) * share
            mask = there[:, None] & (column < size)
            its_total = tl.load(totals + source[:, None] * size + column, mask, 0.0)
            total = total * fade + its_total * share
            top = new_top

    result = (total / tl.where(live[:, None], weight, 1.0)).to(out.dtype.element_ty)
    target = index.to(tl.int64)[:, None] * size + column
    tl.store(out + target, result, (row < out_rows)[:, None] & (column < size))
