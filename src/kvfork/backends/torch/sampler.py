"""Sampling in PyTorch operators, by the same rules as `csrc/sampler.h`.

Whatever decides a shape or a branch is known to the host, so nothing here waits for the device.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.devices import upload
from kvfork.backends.slots import SlotTables
from kvfork.sampling.metadata import ARRAYS, COLUMNS, CONFIDENCE_TOKENS, table_of

CPU_LOGITS = 1 << 19  # Worked on at a time, so that they stay in the processor's cache.
GROUP = 256  # A token is found by its group first, which spares a running sum of the vocabulary.


def column(table: Tensor, name: str) -> Tensor:
    """A field of some records, as [record, 1]."""
    return table[:, COLUMNS[name], None]


def indices(table: Tensor, name: str) -> Tensor:
    """A field that names a row of something, as [record]."""
    return table[:, COLUMNS[name]].long()


def edits_in(records: np.ndarray) -> frozenset[str]:
    """The tables that any of them reads."""
    return frozenset(name for name in (*ARRAYS, "counts") if records[name].any())


def sample(
    logits: Tensor, records: np.ndarray, slots: SlotTables, processed: Tensor | None
) -> Tensor:
    """As `Backend.sample`."""
    most = max(1, CPU_LOGITS // logits.shape[1]) if logits.is_cpu else len(records)
    edits, top, results = edits_in(records), int(records["top_logprobs"].max()), []
    measured = bool(records["measures"].any())
    for at in range(0, len(records), most):
        some, own = (
            records[at : at + most],
            None if processed is None else processed[at : at + most],
        )
        table = upload(table_of(some), logits.device)
        rows = logits.index_select(0, indices(table, "row")).float()
        edited = edit(rows if own is None else own, table, slots, edits)
        result = _sample(rows, edited, some, table, top, measured)
        results.append(keep(result, table, slots, edits))
    return torch.cat(results)


def edit(logits: Tensor, table: Tensor, slots: SlotTables, edits: frozenset[str]) -> Tensor:
    """`logits` have a row for each record, and are left as they are."""
    vocab = logits.shape[1]

    def rows(name: str, of: Tensor) -> Tensor:
        return of.index_select(0, indices(table, name))

    def flags(masks: Tensor) -> Tensor:
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
        return (masks.view(torch.uint8)[:, :, None] & bits).flatten(1)[:, :vocab] != 0

    if "bias" in edits:
        logits = logits + rows("bias", slots.biases)[:, :vocab]
    if "counts" in edits:  # A record with no penalties may read any counts.
        counts, penalty = (
            rows("counts", slots.counts)[:, :vocab],
            column(table, "repetition_penalty"),
        )
        sampled, logits = counts > 0, logits.float()
        if "seen" in edits:
            seen = sampled | flags(rows("seen", slots.masks))
            scaled = torch.where(logits > 0, logits / penalty.float(), logits * penalty.float())
            logits = torch.where(seen, scaled, logits)
        logits = logits - counts * column(table, "frequency_penalty").float()
        logits -= sampled * column(table, "presence_penalty").float()
    if edits & {"allowed", "unbanned"}:
        allowed = flags(rows("allowed", slots.masks) & rows("unbanned", slots.masks))
        logits = logits.masked_fill(~allowed, -math.inf)
    return logits


def keep(result: Tensor, table: Tensor, slots: SlotTables, edits: frozenset[str]) -> Tensor:
    counts = indices(table, "counts") if "counts" in edits else None
    slots.keep(indices(table, "slot"), result[:, 0, 0].int(), counts)
    return result


def _sample(
    logits: Tensor, edited: Tensor, records: np.ndarray, table: Tensor, count: int, measured: bool
) -> Tensor:
    field = partial(column, table)
    top, best = edited.max(1, keepdim=True)
    sound = top.isfinite() & logits.amax(1, keepdim=True).isfinite()
    scores, tokens, floor = edited, best, field("floor").float()
    if records["temperature"].any():
        scores = (edited - top).mul_(field("scale").float())
        if (records["min_p_first"] * records["min_p"]).any():
            scores.masked_fill_(field("min_p_first").bool() & (scores < floor), -math.inf)
        scores = _narrow(scores, floor, records)
        tokens = torch.where(
            field("temperature") > 0, _invert(scores.exp(), field("uniform")), best
        )
    tokens = torch.where(field("token") >= 0, field("token").long(), tokens)
    measures = _measures(logits, scores, tokens) if measured else None
    if not records["raw"].all():
        logits = torch.where(field("raw").bool(), logits, scores)
    logprobs = logits.log_softmax(1)
    if count:
        tokens = torch.cat([tokens, logprobs.topk(count).indices], 1)
    found = logprobs.gather(1, tokens).masked_fill_(~sound, math.nan)
    pairs = torch.stack([tokens.double(), found.double()], 2)
    return pairs if measures is None else torch.cat([pairs, measures], 1)


def _measures(logits: Tensor, scores: Tensor, tokens: Tensor) -> Tensor:
    raw = logits.log_softmax(1)
    sampling = scores.log_softmax(1).gather(1, tokens)[:, 0]
    entropy = torch.special.entr(raw.exp()).sum(1)
    likeliest = raw.topk(min(CONFIDENCE_TOKENS, raw.shape[1])).values
    confidence = -likeliest.nan_to_num(neginf=math.nan).nanmean(1)
    measures = torch.stack([sampling, entropy, confidence, torch.zeros_like(entropy)], 1)
    return measures.double().view(len(measures), -1, 2)


def _narrow(scores: Tensor, floor: Tensor, records: np.ndarray) -> Tensor:
    """Drop what top-k, then top-p, then min-p's `floor` leave out. Ties with the last stay."""
    ks, ps = records["top_k"], records["top_p"]
    # Apart, since only those with no top-k need the whole vocabulary sorted.
    groups = ks > 0, (ks == 0) & (ps < 1)
    settings = np.stack([np.arange(len(ks)), np.where(ks, ks, scores.shape[1]), ps], 1)
    for group in (settings[chosen] for chosen in groups if chosen.any()):
        places, top_k, top_p = upload(group, scores.device).split(1, 1)
        rows, last = places[:, 0].long(), top_k.long() - 1
        some = scores.index_select(0, rows)
        best = some.topk(int(group[:, 1].max())).values
        if (group[:, 2] < 1).any():
            weights = some.exp().masked_fill_(some < best.gather(1, last), 0)
            mass = top_p * weights.sum(1, keepdim=True, dtype=torch.float64)
            short = (best.exp().cumsum(1, dtype=torch.float64) < mass).sum(1, keepdim=True)
            last = torch.where(top_p < 1, last.minimum(short), last)
        floor.index_copy_(0, rows, best.gather(1, last).maximum(floor.index_select(0, rows)))
    if np.any(groups) or records["min_p"].any():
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
