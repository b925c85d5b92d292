"""A user's own functions on the logits of one sample."""

import torch
from torch import Tensor

from kvfork.sampling.sample import Sample
from kvfork.structured.masks import flags_of


@torch.no_grad()
def process(sample: Sample, row: Tensor) -> Tensor:
    """The logits to sample from, in float32. `row` stays as it is."""
    logits, params, metadata = row.clone(), sample.resolved.params, sample.metadata()
    for processor in params.logits_processors:
        logits = processor(list(sample.tokens), logits)
        if not isinstance(logits, Tensor):
            kind = type(logits).__name__
            raise TypeError(f"a logits processor must return a tensor, not {kind}")
        if logits.shape != row.shape:
            raise ValueError(
                f"a logits processor must return {len(row)} logits in one dimension, "
                f"not {tuple(logits.shape)}"
            )
        logits = logits.to(row.device, torch.float32)
    if not logits.max() < torch.inf:
        raise ValueError("a logits processor returned NaN or infinity")
    left = (logits > -torch.inf).cpu().numpy()
    unbanned = metadata.unbanned if len(sample.tokens) < params.min_tokens else None
    for mask in (metadata.allowed, unbanned):
        left &= mask is None or flags_of(mask, len(row))
    if not left.any():
        raise ValueError("the logits processors left no token that may be drawn")
    return logits.detach().clone(memory_format=torch.contiguous_format)  # It may reuse its own.
