"""One program samples one token, in a few passes over its logits and with no sort.

A *score* is an edited logit less the largest, over the temperature. A *weight* is its exponential.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import max_of, min_of, running_sum, sum_of
from kvfork.sampling import metadata

WIDTH = tl.constexpr(metadata.WIDTH)
TEMPERATURE, SCALE, FLOOR, TOP_K, TOP_P, MIN_P_FIRST, TOKEN, RAW, UNIFORM = (
    tl.constexpr(metadata.COLUMNS[name])
    for name in "temperature scale floor top_k top_p min_p_first token raw uniform".split()  # noqa: SIM905
)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _scores(row, first, top, scale, vocab: tl.constexpr, tile: tl.constexpr):
    at = first + tl.arange(0, tile)
    return (tl.load(row + at, at < vocab, -INFINITY).to(tl.float32) - top) * scale


@triton.jit
def _largest(row, vocab: tl.constexpr, tile: tl.constexpr):
    """The largest logit and its first token. A NaN counts as infinite."""
    tops, tokens = tl.full([tile], -INFINITY, tl.float32), tl.full([tile], 0, tl.int32)
    for first in range(0, vocab, tile):
        logits = _scores(row, first, 0.0, 1.0, vocab, tile)
        logits = tl.where(logits == logits, logits, INFINITY)
        tokens = tl.where(logits > tops, first + tl.arange(0, tile), tokens)
        tops = tl.maximum(tops, logits)
    top = max_of(tops, 0)
    return top, min_of(tl.where(tops == top, tokens, vocab), 0)


@triton.jit
def _weight(row, top, scale, floor, vocab: tl.constexpr, tile: tl.constexpr):
    """Of all the scores from `floor` up."""
    sums = tl.full([tile], 0.0, tl.float32)
    for first in range(0, vocab, tile):
        scores = _scores(row, first, top, scale, vocab, tile)
        sums += tl.where(scores >= floor, tl.exp(scores), 0.0)
    return sum_of(sums, 0)


@triton.jit
def _cut(
    row, top, scale, low, target, weighed: tl.constexpr, vocab: tl.constexpr, tile: tl.constexpr
):
    """The highest floor, from `low` up, that keeps `target` tokens, or that much weight.

    It bisects, and moves each bound on to the nearest score, so about log2(vocab) passes do.
    """
    high = tl.full([], 0.0, tl.float32)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((low < pivot) & (pivot < high), pivot, low)
        kept = tl.full([tile], 0.0, tl.float32)
        above, below = kept + INFINITY, kept - INFINITY
        for first in range(0, vocab, tile):
            scores = _scores(row, first, top, scale, vocab, tile)
            over = scores > pivot
            kept += tl.where(over, tl.exp(scores) if weighed else 1.0, 0.0)
            above = tl.minimum(above, tl.where(over, scores, INFINITY))
            below = tl.maximum(below, tl.where(over, -INFINITY, scores))
        enough = sum_of(kept, 0) >= target
        low = tl.where(enough, min_of(above, 0), low)
        high = tl.where(enough, high, max_of(below, 0))
    return low


@triton.jit
def _passing(weights, target, count: tl.constexpr):
    """As `sampler._passing`, in float64."""
    running, places = running_sum(weights, 0), tl.arange(0, count)
    last = max_of(tl.where(weights > 0, places, 0), 0)
    found = min_of(tl.where((running > target) & (weights > 0), places, last), 0)
    return found, target - sum_of(tl.where(places < found, weights, 0.0), 0)


@triton.jit
def _invert(
    row, top, scale, floor, uniform, vocab: tl.constexpr, tile: tl.constexpr, tiles: tl.constexpr
):
    """The token at which the running weight passes the share `uniform` of the whole."""
    sums = tl.full([tiles], 0.0, tl.float64)
    for first in range(0, vocab, tile):
        scores = _scores(row, first, top, scale, vocab, tile)
        weight = sum_of(tl.where(scores >= floor, tl.exp(scores), 0.0), 0)
        sums = tl.where(tl.arange(0, tiles) == first // tile, weight.to(tl.float64), sums)
    nth, rest = _passing(sums, uniform * sum_of(sums, 0), tiles)
    scores = _scores(row, nth * tile, top, scale, vocab, tile)
    weights = tl.where(scores >= floor, tl.exp(scores), 0.0).to(tl.float64)
    place, _ = _passing(weights, rest, tile)
    return nth * tile + place


@triton.jit
def sample(
    out, norms, logits, edited, table, vocab: tl.constexpr, tile: tl.constexpr, tiles: tl.constexpr
):
    """`edited` may be None. `norms` get what makes a logprob of any other logit."""
    index = tl.program_id(0).to(tl.int64)
    record = table + index * WIDTH
    scale, floor = tl.load(record + SCALE).to(tl.float32), tl.load(record + FLOOR).to(tl.float32)
    top_k, top_p = tl.load(record + TOP_K).to(tl.float32), tl.load(record + TOP_P)
    raw_row = logits + index * vocab
    raw_top, token = _largest(raw_row, vocab, tile)
    if edited is None:
        row, top = raw_row, raw_top
    else:
        row = edited + index * vocab
        top, token = _largest(row, vocab, tile)

    logprob = tl.full([], float("nan"), tl.float32)
    if (tl.abs(top) < INFINITY) & (tl.abs(raw_top) < INFINITY):
        lowest = tl.full([], -INFINITY, tl.float32)
        cut = lowest
        if top_k > 0:
            cut = _cut(row, top, scale, cut, top_k, False, vocab, tile)
        if tl.load(record + MIN_P_FIRST) != 0:
            cut = tl.maximum(cut, floor)
        if top_p < 1:
            # The likeliest token weighs 1, and always stays.
            mass = top_p.to(tl.float32) * _weight(row, top, scale, cut, vocab, tile)
            cut = _cut(row, top, scale, cut, tl.maximum(mass, 1.0), True, vocab, tile)
        floor = tl.maximum(floor, cut)

        if tl.load(record + TOKEN) >= 0:
            token = tl.load(record + TOKEN).to(tl.int32)
        elif tl.load(record + TEMPERATURE) > 0:
            token = _invert(row, top, scale, floor, tl.load(record + UNIFORM), vocab, tile, tiles)
        if tl.load(record + RAW) != 0:
            top, scale, floor = raw_top, tl.full([], 1.0, tl.float32), lowest
            logit = tl.load(raw_row + token).to(tl.float32)
            log_weight = tl.log(_weight(raw_row, top, scale, floor, vocab, tile))
        else:
            logit = tl.load(row + token).to(tl.float32)
            log_weight = tl.log(_weight(row, top, scale, floor, vocab, tile))
        score = (logit - top) * scale
        logprob = tl.where(score >= floor, score - log_weight, -INFINITY)
        tl.store(norms + 4 * index, top)
        tl.store(norms + 4 * index + 1, scale)
        tl.store(norms + 4 * index + 2, floor)
        tl.store(norms + 4 * index + 3, log_weight)
    tl.store(out + 2 * index, token.to(tl.float64))
    tl.store(out + 2 * index + 1, logprob.to(tl.float64))
