"""Paged attention in Triton. `tiling.py` explains the arrays and the words.

A query's bits do not depend on its tile, or on where a task begins and ends. Keys that it does not
see change nothing, an empty partial merges into another exactly, and weights add up as integers.
The kernel must be compiled with no fused multiply-adds, which each tile would get in other places.

An int8 cache's codes are widened exactly. Its scales multiply the scores and the weights instead.

How much there is to do is read from `bounds`, never from an argument, so that a CUDA graph can
replay the kernel on any step that fits its buffers.
"""

import triton
import triton.language as tl

from kvfork.backends.triton import cache_kernels, stacks, tiling
from kvfork.backends.triton.elementwise import LOG2_E, read, sigmoid, tanh, write
from kvfork.backends.triton.interpreter import inline, max_of, min_of, product, rounded, sum_of

TASK_FIELDS = tl.constexpr(len(tiling.Task._fields))
SPANS_PER_DOUBLING = tl.constexpr(stacks.SPANS_PER_DOUBLING)
# Below any score, but finite, so that a query which has seen no key yet merges without a NaN.
FLOOR = tl.constexpr(-1e30)
# From 1 to 2, the bits of a float32 count in steps of this size.
BITS_OF_ONE, STEP = tl.constexpr(0x3F800000), tl.constexpr(2.0**-23)


@inline
def _empty(tile: tl.constexpr, columns: tl.constexpr):
    """A partial is each query's largest score, its sum of weights, and its weighted values."""
    weight = tl.full([tile], 0.0, tl.float32)
    return weight + FLOOR, weight, tl.full([tile, columns], 0.0, tl.float32)


@inline
def _fetch(tops, weights, totals, place, column, live, size: tl.constexpr):
    total = tl.load(totals + place[:, None] * size + column, live[:, None] & (column < size), 0.0)
    return tl.load(tops + place), tl.load(weights + place), total


@inline
def _merge(earlier, later):
    top = tl.maximum(earlier[0], later[0])
    fade, share = tl.exp2(earlier[0] - top), tl.exp2(later[0] - top)
    total = earlier[2] * fade[:, None] + later[2] * share[:, None]
    return top, earlier[1] * fade + later[1] * share, total


@inline
def _span_end(key, span: tl.constexpr):
    """As in `stacks.span_bounds`."""
    length = tl.full([], span, tl.int32)
    while key // length >= 2 * SPANS_PER_DOUBLING:
        length *= 2
    return (key // length + 1) * length


@inline
def _scan(
    partial, queries, position, keys, values, scales, kv_head, column, table, start, stop, lowest,
    scale, masked: tl.constexpr, window: tl.constexpr, softcap: tl.constexpr,
    block_size: tl.constexpr, address_stride: tl.constexpr, stride: tl.constexpr,
    size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr, key_tile: tl.constexpr,
    aligned: tl.constexpr,
):  # fmt: skip
    """Take in one head's keys. Unless `masked`, they are whole tiles that every query sees."""
    top, weight, total = partial
    depth = tl.arange(0, padded)[None, :]
    for first in range(start, stop, key_tile):
        at = first + tl.arange(0, key_tile)
        # What no query sees may be NaN, and 0 x NaN is NaN, so a key that one sees is read again.
        held = tl.maximum(tl.minimum(at, stop - 1), lowest) if masked else at
        address = tl.load(table + held // block_size).to(tl.int64)
        cached = (address * address_stride + held % block_size * stride)[:, None]
        k = tl.load(keys + cached + depth, depth < size, 0.0)
        if scales is not None:
            k = cache_kernels.widened(k, queries.dtype)
            if queries.dtype == tl.float32:
                # The compiler's own barrier would follow the load of the queries, which then spill.
                tl.debug_barrier()
        scores = product(queries, tl.trans(k), tl.full([tile, key_tile], 0.0, tl.float32))
        if scales is not None:
            pair = address * (address_stride // 2) + (kv_head * block_size + held % block_size) * 2
            of_keys, of_values = cache_kernels.load_scales(scales + pair, aligned)
            scores *= of_keys[None, :]
        if softcap is not None:
            scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
        else:
            scores = scores * (scale * LOG2_E)
        if masked:
            seen = at[None, :] <= position[:, None]
            if window is not None:
                seen = seen & (at[None, :] > (position - window)[:, None])
            scores = tl.where(seen, scores, float("-inf"))

        new_top = tl.maximum(top, max_of(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        steps = sum_of((shares + 1).to(tl.int32, bitcast=True) - BITS_OF_ONE, 1)
        top, weight = new_top, weight * fade + steps.to(tl.float32) * STEP
        v = tl.load(values + cached + column, column < size, 0.0)
        if scales is not None:  # A scaled weight may be too small for float16.
            v = cache_kernels.widened(v, tl.float32 if queries.dtype == tl.float32 else tl.bfloat16)
            shares *= of_values[None, :]
        total = product(rounded(shares, v.dtype), v, total * fade[:, None])
    return top, weight, total


@inline
def _queries(task, kv_head, group: tl.constexpr, tile: tl.constexpr):
    """Their entries and heads, and which are not padding, which repeats the last query.

    It is volatile so that the results are worked out again, not kept in registers over the keys.
    """
    query, end = tl.load(task, volatile=True) + tl.arange(0, tile), tl.load(task + 1)
    held = tl.minimum(query, end - 1)
    return held // group, kv_head * group + held % group, query < end


@triton.jit(do_not_specialize=["launch"], do_not_specialize_on_alignment=["positions"])
def attend(
    out, q, keys, values, scales, tops, weights, totals, sinks, gates, bounds, tasks, rows, places,
    positions, tables, launch, scale, gate_stride, window: tl.constexpr, softcap: tl.constexpr,
    block_size: tl.constexpr, address_stride: tl.constexpr, kv_heads: tl.constexpr,
    group: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, span: tl.constexpr,
    tile: tl.constexpr, key_tile: tl.constexpr, columns: tl.constexpr, resumes: tl.constexpr,
    aligned: tl.constexpr,
):  # fmt: skip
    """The tasks of one launch. A job is a task's `columns` of the values of one key head.

    Unless it `resumes`, no task may begin from earlier partials. Only an int8 cache has `scales`,
    each pair of which may be `aligned` to four bytes.
    """
    parts: tl.constexpr = (size + columns - 1) // columns
    jobs: tl.constexpr = kv_heads * parts
    first_job, last_job = tl.load(bounds + launch) * jobs, tl.load(bounds + launch + 1) * jobs
    heads: tl.constexpr = kv_heads * group
    for job in tl.range(
        first_job + tl.program_id(0), last_job, tl.num_programs(0), disable_licm=True
    ):
        task, kv_head = tasks + job // jobs * TASK_FIELDS, job // parts % kv_heads
        table, start, stop = tables + tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)
        closed, depth = tl.load(task + 5), tl.arange(0, padded)[None, :]
        column = job % parts * columns + tl.arange(0, columns)[None, :]
        entry, head, live = _queries(task, kv_head, group, tile)
        row = tl.load(rows + entry).to(tl.int64)
        position = tl.load(positions + row)
        queries = tl.load(q + (row * heads + head)[:, None] * size + depth, depth < size, 0.0)

        merged, partial = _empty(tile, columns), _empty(tile, columns)
        if resumes:
            place = tl.load(places + entry).to(tl.int64) * heads + head
            for nth in tl.range(0, closed, num_stages=3):
                stored = _fetch(tops, weights, totals, place + nth * heads, column, live, size)
                merged = _merge(merged, stored)
            if tl.load(task + 6) > 0:
                partial = _fetch(tops, weights, totals, place + closed * heads, column, live, size)

        stop, lowest = tl.minimum(stop, max_of(position, 0) + 1), start
        its_keys, its_values = keys + kv_head * size, values + kv_head * size
        if window is not None:
            lowest = tl.maximum(start, min_of(position, 0) - (window - 1))
            start = tl.where(lowest < stop, lowest // key_tile * key_tile, stop)
        seen_by_all = (min_of(position, 0) + 1) // key_tile * key_tile
        while start < stop:
            end = tl.minimum(_span_end(start, span), stop)
            # Widening the bytes of a large head takes the registers that a second loop would.
            if window is None and not resumes and (scales is None or padded <= 128):
                middle = tl.maximum(start, tl.minimum(end, seen_by_all))
                partial = _scan(
                    partial, queries, position, its_keys, its_values, scales, kv_head, column,
                    table, start, middle, lowest, scale, False, window, softcap, block_size,
                    address_stride, kv_heads * size, size, padded, tile, key_tile, aligned,
                )  # fmt: skip
                start = middle
            partial = _scan(
                partial, queries, position, its_keys, its_values, scales, kv_head, column, table,
                start, end, lowest, scale, True, window, softcap, block_size, address_stride,
                kv_heads * size, size, padded, tile, key_tile, aligned,
            )  # fmt: skip
            merged, partial, start = _merge(merged, partial), _empty(tile, columns), end
        top, weight, total = merged

        entry, head, live = _queries(task, kv_head, group, tile)
        inside = live[:, None] & (column < size)
        if closed < 0:
            place = tl.load(places + entry).to(tl.int64) * heads + head
            tl.store(tops + place, top, live)
            tl.store(weights + place, weight, live)
            tl.store(totals + place[:, None] * size + column, total, inside)
        else:
            if sinks is not None:  # A score with no value.
                weight += tl.exp2(tl.minimum(tl.load(sinks + head) * LOG2_E - top, 120.0))
            row, result = tl.load(rows + entry).to(tl.int64), total * (1 / weight)[:, None]
            if gates is not None:  # Each follows its query.
                gate = (row * gate_stride + head * (2 * size))[:, None] + column
                result *= sigmoid(read(gates + gate, inside))
            write(out + (row * heads + head)[:, None] * size + column, result, inside)
