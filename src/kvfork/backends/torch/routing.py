"""From a token's router logits to its experts and their weights, in PyTorch operators."""

import torch
from torch import Tensor

from kvfork.backends.torch.parts import ExpertWeights


def route(logits: Tensor, own: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Both are [row, rank], from the likeliest down."""
    spec = own.spec
    if sigmoid := spec.sigmoid:
        shares = logits.sigmoid()
        scores = shares if own.bias is None else shares + own.bias
        scores = _in_best_groups(scores, *sigmoid.groups) if sigmoid.groups else scores
        chosen = scores.topk(spec.chosen).indices
        shares = shares.gather(1, chosen)
        total = shares.sum(1, keepdim=True) + sigmoid.epsilon if spec.renormalise else 1
        shares = shares / total * sigmoid.scale
    else:
        top, chosen = logits.topk(spec.chosen)
        shares = top.softmax(1) if spec.renormalise else logits.softmax(1).gather(1, chosen)
    return chosen, shares if own.scales is None else shares * own.scales[chosen]


def _in_best_groups(scores: Tensor, count: int, kept: int) -> Tensor:
    """Experts of the other groups get a score that no one chooses."""
    grouped = torch.unflatten(scores, 1, (count, -1))
    worst = grouped.topk(2).values.sum(2).topk(count - kept, largest=False).indices
    return grouped.scatter(
        1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
    ).flatten(1)
