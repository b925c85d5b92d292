"""Drawing tokens in one launch, by the rules of `backends/torch/sampler.py`."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.torch import sampler
from kvfork.backends.triton import sampling_kernel
from kvfork.backends.triton.interpreter import OPTIONS
from kvfork.sampling.draw import Draw

LOGIT_TILE = 8192


def draw_some(logits: Tensor, draws: list[Draw]) -> Tensor:
    if any(draw.top_logprobs for draw in draws):
        return sampler.draw_some(logits, draws)
    logits, table, edited = logits.contiguous(), sampler.tabulate(draws, logits.device), None
    if any(draw.changes_logits for draw in draws):
        edited = sampler.edit(logits.index_select(0, table[:, 0].long()).float(), draws)
    out, vocab = table.new_empty((len(draws), 1, 2)), logits.shape[1]
    tile = min(LOGIT_TILE, next_power_of_2(vocab))
    sampling_kernel.draw[(len(draws),)](
        out, logits, edited, table, vocab, tile, next_power_of_2(cdiv(vocab, tile)),
        num_warps=cdiv(tile, 256), **OPTIONS,
    )  # fmt: skip
    return out
