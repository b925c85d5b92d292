"""Drawing tokens in PyTorch operators, by the same rules as `csrc/sampler.h`."""

import math

import torch

from kvfork.runtime.batch import Draw, Edits, Pick


def sample(logits: torch.Tensor, draws: list[Draw]) -> list[Pick]:
    return [_pick(logits[draw.row].float(), draw) for draw in draws]


def _pick(logits: torch.Tensor, draw: Draw) -> Pick:
    edited = _edit(logits, draw.edits) if draw.edits else logits
    if not edited.max().isfinite():
        return 0, math.nan, []
    scores = _narrow(edited, draw) if draw.temperature else edited
    if draw.token is not None:
        token = draw.token
    elif draw.temperature:
        cumulative = scores.exp().double().cumsum(0)
        token = int(torch.searchsorted(cumulative, draw.uniform * cumulative[-1], right=True))
    else:
        token = int(scores.argmax())
    logprobs = (logits if draw.raw else scores).log_softmax(0)
    values, tokens = logprobs.topk(min(draw.top_logprobs, len(logits)))
    top = [
        pair for pair in zip(tokens.tolist(), values.tolist(), strict=True) if pair[1] > -math.inf
    ]
    return token, float(logprobs[token]), top


def _edit(logits: torch.Tensor, edits: Edits) -> torch.Tensor:
    tokens = torch.from_numpy(edits.tokens).to(logits.device, torch.int64)
    before, penalty, after = torch.from_numpy(edits.values).to(logits.device)
    some = logits[tokens] + before
    return logits.index_put(
        (tokens,), torch.where(some > 0, some / penalty, some * penalty) + after
    )


def _narrow(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    """Scores with a maximum of 0, after temperature, top-k, top-p and min-p. Ties stay."""
    scores = (logits - logits.max()) * min(1 / draw.temperature, 1e30)
    floor = math.log(draw.min_p) if draw.min_p else -math.inf
    if draw.top_k or draw.top_p < 1:
        best = scores.topk(min(draw.top_k or len(scores), len(scores))).values
        if draw.top_p < 1:
            mass = scores[scores >= best[-1]].exp().double().sum()
            enough = torch.searchsorted(best.exp().double().cumsum(0), draw.top_p * mass)
            best = best[: int(enough) + 1]
        floor = max(floor, float(best[-1]))
    return scores.masked_fill(scores < floor, -math.inf)
