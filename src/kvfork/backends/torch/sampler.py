"""Drawing tokens in PyTorch operators, by the same rules as `csrc/sampler.h`.

Whatever decides a shape or a branch is known to the host, so only `collect` waits for the device.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.devices import upload
from kvfork.sampling.draw import Draw, Pick

# Logits worked on at a time: a CPU wants them in its cache, and a GPU wants few launches.
CPU_LOGITS, GPU_LOGITS = 1 << 19, 1 << 25
SETTINGS = 11
GROUP = 256  # A token is found by its group first, which spares a running sum of the vocabulary.


def launch(
    logits: Tensor, draws: list[Draw], method: Callable[[Tensor, list[Draw]], Tensor] | None = None
) -> list[Tensor]:
    """Queue the draws. Each gets a row of (token, logprob) pairs: its own, then the top."""
    most = max(1, (CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // logits.shape[1])
    draws = [_simplify(draw, logits.shape[1]) for draw in draws]
    return [
        (method or draw_some)(logits, draws[at : at + most]) for at in range(0, len(draws), most)
    ]


def collect(results: list[Tensor], draws: list[Draw]) -> list[Pick]:
    """Fetch the results of any number of launches, in one transfer."""
    picks: list[Pick] = []
    for draw, row in zip(draws, _fetch(results), strict=True):
        (token, logprob), top = row[0], row[1 : 1 + draw.top_logprobs]
        if top:
            top.sort(key=lambda pair: (-pair[1], pair[0]))
        if math.isnan(logprob):
            picks.append((draw.token or 0, math.nan, []))
        else:
            picks.append((int(token), logprob, [(int(t), p) for t, p in top if p > -math.inf]))
    return picks


def _fetch(results: list[Tensor]) -> Iterator[list[list[float]]]:
    if results:
        flat = [result.flatten() for result in results]
        joined = (torch.cat(flat) if len(flat) > 1 else flat[0]).cpu().numpy()
        for result in results:
            part, joined = joined[: result.numel()], joined[result.numel() :]
            yield from part.reshape(result.shape).tolist()


def tabulate(draws: list[Draw], device: torch.device) -> Tensor:
    """A row of `SETTINGS` numbers for each draw."""
    rows = [
        (
            draw.row,
            draw.uniform,
            min(1 / draw.temperature, 1e30) if draw.temperature else 1,
            math.log(draw.min_p) if draw.min_p else -math.inf,
            draw.token or 0,
            draw.token is not None,
            not draw.temperature,
            draw.raw,
            draw.top_k,
            draw.top_p,
            draw.min_p_first,
        )
        for draw in draws
    ]
    return upload(np.array(rows, np.float64), device)


def draw_some(logits: Tensor, draws: list[Draw]) -> Tensor:
    table = tabulate(draws, logits.device)
    rows, uniform, scale, floor, given, scored, greedy, raw, _, _, first = table.split(1, 1)
    logits = logits.index_select(0, rows[:, 0].long()).float()
    edited = edit(logits, draws)
    top, best = edited.max(1, keepdim=True)
    sound = top.isfinite() & logits.amax(1, keepdim=True).isfinite()
    scores, tokens = edited, best
    if any(draw.temperature for draw in draws):
        scores = (edited - top).mul_(scale.float())
        if any(draw.min_p_first and draw.min_p for draw in draws):
            scores.masked_fill_(first.bool() & (scores < floor.float()), -math.inf)
        scores = _narrow(scores, floor.float(), draws)
        tokens = torch.where(greedy.bool(), best, _invert(scores.exp(), uniform))
    tokens = torch.where(scored.bool(), given.long(), tokens)

    if not all(draw.raw for draw in draws):
        logits = torch.where(raw.bool(), logits, scores)
    logprobs = logits.log_softmax(1)
    if count := min(max(draw.top_logprobs for draw in draws), logits.shape[1]):
        tokens = torch.cat([tokens, logprobs.topk(count).indices], 1)
    found = logprobs.gather(1, tokens).masked_fill_(~sound, math.nan)
    return torch.stack([tokens.double(), found.double()], 2)


def _simplify(draw: Draw, vocab: int) -> Draw:
    """Without the settings that have no effect."""
    if draw.raw and draw.token is not None:
        return Draw(draw.row, top_logprobs=draw.top_logprobs, token=draw.token)
    if not draw.temperature:  # Its logprobs are of the edited logits: a point mass says nothing.
        return draw._replace(top_k=0, top_p=1.0, min_p=0.0)
    return draw if draw.top_k < vocab else draw._replace(top_k=0)


def edit(logits: Tensor, draws: list[Draw]) -> Tensor:
    """`logits` are float32, and have a row for each draw. They are left as they are."""
    if any(draw.processed is not None for draw in draws):
        pairs = zip(logits, draws, strict=True)
        logits = torch.stack([row if d.processed is None else d.processed for row, d in pairs])
    return _forbid(_apply_edits(logits, draws), draws)


def _forbid(logits: Tensor, draws: list[Draw]) -> Tensor:
    if all(draw.mask is None for draw in draws):
        return logits
    vocab, device = logits.shape[1], logits.device
    anything = np.full(-(-vocab // 32), 0xFFFFFFFF, np.uint32)
    masks = np.stack([anything if draw.mask is None else draw.mask for draw in draws])
    bits = upload(1 << np.arange(8, dtype=np.uint8), device)
    allowed = (upload(masks.view(np.uint8), device)[:, :, None] & bits).flatten(1)[:, :vocab]
    return logits.masked_fill(allowed == 0, -math.inf)


def _apply_edits(logits: Tensor, draws: list[Draw]) -> Tensor:
    edits = [(row, draw.edits) for row, draw in enumerate(draws) if draw.edits]
    if not edits:
        return logits
    out, flat = logits.flatten().clone(), logits.flatten()
    own = [(row, one.tokens, one.values) for row, one in edits]
    shared = [
        (row, one.repeated, np.array([[0], [one.penalty], [0]], "f").repeat(len(one.repeated), 1))
        for row, one in edits
        if len(one.repeated)
    ]
    for part in filter(None, (shared, own)):  # A token that is in both gets its own values.
        places = [tokens.astype(np.int64) + row * logits.shape[1] for row, tokens, _ in part]
        at = upload(np.concatenate(places), logits.device)
        values = upload(np.concatenate([values for _, _, values in part], 1), logits.device)
        before, penalty, after = values.unbind()
        some = flat.index_select(0, at) + before
        out.index_copy_(0, at, torch.where(some > 0, some / penalty, some * penalty) + after)
    return out.view_as(logits)


def _narrow(scores: Tensor, floor: Tensor, draws: list[Draw]) -> Tensor:
    """Drop what top-k, then top-p, then min-p's `floor` leave out. Ties with the last stay."""
    vocab = scores.shape[1]
    limited = [(row, draw.top_k, draw.top_p) for row, draw in enumerate(draws) if draw.top_k]
    # Apart, since only these need the whole vocabulary sorted.
    unlimited = [
        (row, vocab, draw.top_p)
        for row, draw in enumerate(draws)
        if draw.top_p < 1 and not draw.top_k
    ]
    for group in filter(None, (limited, unlimited)):
        places, top_k, top_p = upload(np.array(group, np.float64), scores.device).split(1, 1)
        rows, last = places[:, 0].long(), top_k.long() - 1
        some = scores.index_select(0, rows)
        best = some.topk(max(k for _, k, _ in group)).values
        if any(p < 1 for _, _, p in group):
            weights = some.exp().masked_fill_(some < best.gather(1, last), 0)
            mass = top_p * weights.sum(1, keepdim=True, dtype=torch.float64)
            short = (best.exp().cumsum(1, dtype=torch.float64) < mass).sum(1, keepdim=True)
            last = torch.where(top_p < 1, last.minimum(short), last)
        floor.index_copy_(0, rows, best.gather(1, last).maximum(floor.index_select(0, rows)))
    if limited or unlimited or any(draw.min_p for draw in draws):
        scores.masked_fill_(scores < floor, -math.inf)
    return scores


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """The token at which the running weight passes the share `uniform` of the whole."""
    groups = functional.pad(weights, (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    sums = groups.sum(2, dtype=torch.float64)
    group, rest = _passing(sums, uniform * sums.sum(1, keepdim=True))
    inside = groups.gather(1, group[:, :, None].expand(-1, 1, GROUP))[:, 0]
    return group * GROUP + _passing(inside.double(), rest)[0]


def _passing(weights: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running weight passes `target`, and how far into that weight.

    Rounding may leave it unreached: the answer is then the last place with any weight. It is a
    valid index even among NaNs, since a bad one on a GPU would end the process's use of it.
    """
    running, places = weights.cumsum(1), torch.arange(weights.shape[1], device=weights.device)
    last = (places * (weights > 0)).amax(1, keepdim=True)
    found = torch.where((running > target) & (weights > 0), places, last).amin(1, keepdim=True)
    return found, target - (running - weights).gather(1, found)
