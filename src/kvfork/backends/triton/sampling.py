"""Sampling in one launch, by the rules of `backends/torch/sampler.py`."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.slots import SlotTables
from kvfork.backends.torch import sampler
from kvfork.backends.triton import sampling_kernel
from kvfork.backends.triton.interpreter import OPTIONS

LOGIT_TILE = 8192


def sample(
    logits: Tensor,
    table: Tensor,
    slots: SlotTables,
    top: int,
    edits: frozenset[str],
    processed: Tensor | None = None,
) -> Tensor:
    """`logits` have a row for each record. No launch depends on their values, so graphs take it."""
    (count, vocab), edited = logits.shape, processed
    if edits:
        edited = sampler.edit(logits.float() if edited is None else edited, table, slots, edits)
    out, norms = table.new_zeros((count, 1, 2)), table.new_zeros((count, 4), dtype=torch.float32)
    tile = min(LOGIT_TILE, next_power_of_2(vocab))
    sampling_kernel.sample[(count,)](
        out, norms, logits.contiguous(), None if edited is None else edited.contiguous(), table,
        vocab, tile, next_power_of_2(cdiv(vocab, tile)), num_warps=cdiv(tile, 256), **OPTIONS,
    )  # fmt: skip
    if top:
        raw = sampler.column(table, "raw").bool()
        values, tokens = (logits if edited is None else torch.where(raw, logits, edited)).topk(top)
        largest, scale, floor, log_weight = norms.split(1, 1)
        scores = (values.float() - largest) * scale
        logprobs = (scores - log_weight).masked_fill_(scores < floor, -math.inf)
        out = torch.cat([out, torch.stack([tokens.double(), logprobs.double()], 2)], 1)
    return sampler.keep(out, table, slots, edits)
