"""Routing to experts, and summing their results. No launch depends on the routing.

A *choice* is a row and one of its experts, numbered `row * chosen + rank`, the likeliest first.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.decoder_kernels import added
from kvfork.backends.triton.elementwise import INFINITY, read
from kvfork.backends.triton.interpreter import inline, running_sum, sum_of


@inline
def _ordered(at, mask):
    """Without NaNs, so that each rank has one expert."""
    logits = tl.load(at, mask, -INFINITY)
    return tl.where(logits == logits, logits, -INFINITY)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def route(
    lists, sizes, experts, logits, positions, rows, count: tl.constexpr, chosen: tl.constexpr,
    padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """List one expert's choices. Its rank in a row is the number of experts that are likelier."""
    expert, other = tl.program_id(0), tl.arange(0, padded)[None, :]
    size = tl.full([], 0, tl.int32)
    for first in range(0, rows, tile):
        row = first + tl.arange(0, tile)
        own = _ordered(logits + row * count + expert, row < rows)[:, None]
        others = _ordered(
            logits + row[:, None] * count + other, (row < rows)[:, None] & (other < count)
        )
        # In floats, since the compiler counts booleans by way of local memory.
        likelier = tl.where((others > own) | ((others == own) & (other < expert)), 1.0, 0.0)
        rank = sum_of(likelier, 1).to(tl.int32)
        # Padding is in no list, or it would have the weights of more experts read.
        listed = ((rank < chosen) & (tl.load(positions + row, row < rows, -1) >= 0)).to(tl.int32)
        choice, place = row * chosen + rank, size + running_sum(listed, 0) - 1
        tl.store(lists + expert * rows + place, choice, listed > 0)
        tl.store(experts + choice, expert, listed > 0)
        size += sum_of(listed, 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def add_up(
    out, results, experts, logits, scales, gain, epsilon, dense, dense_gain, dense_epsilon, gates,
    positions, rows, count: tl.constexpr, chosen: tl.constexpr, renormalise: tl.constexpr,
    size: tl.constexpr, padded_count: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Each row's weighted results in the order of their ranks, and what its dense MLP adds."""
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    row, column = tl.minimum(row, rows - 1), tl.arange(0, padded)[None, :]
    own, inside = logits + row * count, (row >= 0) & (column < size)
    routed = tl.load(positions + row) >= 0
    top = tl.load(own + tl.load(experts + row * chosen, routed, 0))
    total, weight = tl.full([tile, padded], 0.0, tl.float32), tl.full([tile, 1], 0.0, tl.float32)
    for rank in tl.static_range(chosen):
        expert = tl.load(experts + row * chosen + rank, routed, 0)
        share = tl.exp(tl.load(own + expert) - top)
        weight += share
        if scales is not None:
            share *= tl.load(scales + expert)
        total += share * read(results + (row * chosen + rank) * size + column, inside)
    if not renormalise:
        every = tl.arange(0, padded_count)[None, :]
        weight = sum_of(tl.exp(tl.load(own + every, every < count, -INFINITY) - top), 1)[:, None]
    total = added(total * (1 / weight), gain, epsilon, None, row, column, inside, size)
    if dense is not None:
        values = read(dense + row * size + column, inside)
        total += added(values, dense_gain, dense_epsilon, gates, row, column, inside, size)
    tl.store(out + row * size + column, total, inside)
