"""Routing to experts, and summing their results. No launch depends on the routing.

A *choice* is a row and one of its experts, numbered `row * chosen + rank`, the likeliest first.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.decoder_kernels import added
from kvfork.backends.triton.elementwise import INFINITY, read, sigmoid
from kvfork.backends.triton.interpreter import inline, max_of, min_of, running_sum, sum_of


@inline
def _ordered(at, mask):
    """Without NaNs, so that each rank has one expert."""
    logits = tl.load(at, mask, -INFINITY)
    return tl.where(logits == logits, logits, -INFINITY)


@triton.jit(do_not_specialize=["rows"])
def score(
    out, logits, bias, rows, count: tl.constexpr, groups: tl.constexpr, kept: tl.constexpr,
    padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """What `route` ranks under a `SigmoidRouting`, stored so that its programs all agree on it."""
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    expert = tl.arange(0, padded)[None, :]
    at, inside = row * count + expert, (row < rows) & (expert < count)
    scores = sigmoid(read(logits + at, inside))
    if bias is not None:
        scores += read(bias + expert, expert < count)
    if groups is not None:
        group, merits = expert // (count // groups), tl.full([tile, padded], 0.0, tl.float32)
        for one in range(groups):
            own = tl.where(group == one, scores, -INFINITY)
            best = max_of(own, 1)[:, None]
            first = min_of(tl.where(own == best, expert, padded), 1)[:, None]
            second = max_of(tl.where(expert == first, -INFINITY, own), 1)[:, None]
            merits = tl.where(group == one, best + second, merits)
        better = tl.full([tile, padded], 0, tl.int32)
        for one in range(groups):
            merit = max_of(tl.where(group == one, merits, -INFINITY), 1)[:, None]
            better += ((merit > merits) | ((merit == merits) & (group > one))).to(tl.int32)
        scores = tl.where(better < kept, scores, -INFINITY)
    tl.store(out + at, scores, inside)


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
    sigmoid_scale: tl.constexpr, sigmoid_epsilon: tl.constexpr, size: tl.constexpr,
    padded_count: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Each row's weighted results in the order of their ranks, and what its dense MLP adds.

    With no `sigmoid_scale`, the weights are a softmax.
    """
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    row, column = tl.minimum(row, rows - 1), tl.arange(0, padded)[None, :]
    own, inside = logits + row * count, (row >= 0) & (column < size)
    routed = tl.load(positions + row) >= 0
    top = tl.load(own + tl.load(experts + row * chosen, routed, 0))
    total, weight = tl.full([tile, padded], 0.0, tl.float32), tl.full([tile, 1], 0.0, tl.float32)
    for rank in tl.static_range(chosen):
        expert = tl.load(experts + row * chosen + rank, routed, 0)
        logit = tl.load(own + expert)
        share = tl.exp(logit - top) if sigmoid_scale is None else sigmoid(logit)
        weight += share
        if scales is not None:
            share *= tl.load(scales + expert)
        total += share * read(results + (row * chosen + rank) * size + column, inside)
    if sigmoid_scale is not None:
        total *= sigmoid_scale
        weight = weight + sigmoid_epsilon if renormalise else tl.full([tile, 1], 1.0, tl.float32)
    elif not renormalise:
        every = tl.arange(0, padded_count)[None, :]
        weight = sum_of(tl.exp(tl.load(own + every, every < count, -INFINITY) - top), 1)[:, None]
    total = added(total * (1 / weight), gain, epsilon, None, row, column, inside, size)
    if dense is not None:
        values = read(dense + row * size + column, inside)
        total += added(values, dense_gain, dense_epsilon, gates, row, column, inside, size)
    tl.store(out + row * size + column, total, inside)
