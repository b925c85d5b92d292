"""Sampling in one launch, by the rules of `backends/torch/sampler.py`."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.slots import SlotTables
from kvfork.backends.torch import sampler
from kvfork.backends.triton import sampling_kernel
from kvfork.backends.triton.launching import options
from kvfork.sampling.metadata import MEASURE_PAIRS

LOGIT_TILE = 4096  # With more, its passes would spill registers.


def sample(
    logits: Tensor,
    table: Tensor,
    slots: SlotTables,
    top: int,
    measured: bool,
    edits: frozenset[str],
    processed: Tensor | None = None,
) -> Tensor:
    """`logits` have a row for each record. No launch depends on their values, so graphs take it."""
    (count, vocab), logits, edited = logits.shape, logits.float(), processed
    if edits:
        edited = sampler.edit(logits if edited is None else edited, table, slots, edits)
    out = table.new_zeros((count, 1 + top + MEASURE_PAIRS * measured, 2))
    tile = min(LOGIT_TILE, next_power_of_2(vocab))
    edited = None if edited is None else edited.float().contiguous()
    sampling_kernel.sample[(count,)](
        out, logits.contiguous(), edited, table, top, measured, vocab, tile,
        next_power_of_2(cdiv(vocab, tile)), **options(cdiv(tile, 256)),
    )  # fmt: skip
    return sampler.keep(out, table, slots, edits)
