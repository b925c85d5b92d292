"""One program samples one token, in a few passes over its logits and with no sort.

A *score* is an edited logit less the largest, over the temperature. A *weight* is its exponential,
as an integer, so that weights add up alike in any order.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.elementwise import INFINITY
from kvfork.backends.triton.interpreter import inline, max_of, min_of, running_sum, sum_of
from kvfork.sampling import metadata

WIDTH = tl.constexpr(metadata.WIDTH)
_FIELDS = "temperature scale floor top_k top_p min_p_first top_logprobs token raw uniform"
TEMPERATURE, SCALE, FLOOR, TOP_K, TOP_P, MIN_P_FIRST, TOP_LOGPROBS, TOKEN, RAW, UNIFORM = (
    tl.constexpr(metadata.COLUMNS[name]) for name in _FIELDS.split()
)
MEASURES = tl.constexpr(metadata.COLUMNS["measures"])
ENTROPY = tl.constexpr(int(metadata.Measure.ENTROPY))
CONFIDENCE = tl.constexpr(int(metadata.Measure.CONFIDENCE))
CONFIDENCE_TOKENS = tl.constexpr(metadata.CONFIDENCE_TOKENS)
MEASURE_PAIRS = tl.constexpr(metadata.MEASURE_PAIRS)
# The weight of the likeliest token. Eight million of those fit 63 bits.
ONE = tl.constexpr(2.0**40)
STAGES = tl.constexpr(3)  # A pass fetches two tiles ahead.
PEAKS = tl.constexpr(2048)  # More would take registers, and with fewer, more tokens share one.
SINGLE_STEPS = tl.constexpr(3)  # From the peaks' floor, before bisecting is the better bet.


@inline
def _scores(row, first, top, scale, vocab: tl.constexpr, tile: tl.constexpr):
    at = first + tl.arange(0, tile)
    return (tl.load(row + at, at < vocab, -INFINITY) - top) * scale


@inline
def _largest(row, vocab: tl.constexpr, tile: tl.constexpr):
    """The largest logit, its first token, and the *peaks*.

    A peak is the largest logit of the tokens that are equal modulo `PEAKS`.
    A NaN counts as infinite.
    """
    tops, tokens = tl.full([tile], -INFINITY, tl.float32), tl.full([tile], 0, tl.int32)
    for first in tl.range(0, vocab, tile, num_stages=STAGES):
        logits = _scores(row, first, 0.0, 1.0, vocab, tile)
        logits = tl.where(logits == logits, logits, INFINITY)
        tokens = tl.where(logits > tops, first + tl.arange(0, tile), tokens)
        tops = tl.maximum(tops, logits)
    top = max_of(tops, 0)
    peaks = max_of(tl.reshape(tops, [tile // PEAKS, PEAKS]), 0) if tile > PEAKS else tops
    return top, min_of(tl.where(tops == top, tokens, vocab), 0), peaks


@inline
def _weights(scores, kept):
    return (tl.where(kept, tl.exp(scores), 0.0) * ONE).to(tl.int64)


@inline
def _sums(row, top, scale, floor, vocab: tl.constexpr, tile: tl.constexpr, tiles: tl.constexpr):
    """Each tile's weight, of the scores from `floor` up."""
    sums = tl.full([tiles], 0, tl.int64)
    for first in tl.range(0, vocab, tile, num_stages=STAGES):
        scores = _scores(row, first, top, scale, vocab, tile)
        weight = sum_of(_weights(scores, scores >= floor), 0)
        sums = tl.where(tl.arange(0, tiles) == first // tile, weight, sums)
    return sums


@inline
def _middle(low, high):
    pivot = low * 0.5 + high * 0.5
    return tl.where((low < pivot) & (pivot < high), pivot, low)


@inline
def _split(scores, pivot, weighed: tl.constexpr):
    """What each score adds if the floor is over `pivot`; the scores over it; and the others."""
    over = scores > pivot
    kept = _weights(scores, over) if weighed else over.to(tl.int32)
    return kept, tl.where(over, scores, INFINITY), tl.where(over, -INFINITY, scores)


@inline
def _narrowed(low, high, kept, above, below, target):
    """One bound moves past the pivot, to the nearest score."""
    enough = sum_of(kept, 0).to(tl.float64) >= target
    return tl.where(enough, min_of(above, 0), low), tl.where(enough, high, max_of(below, 0))


@inline
def _cut(
    row, peaks, top, scale, least, target, weighed: tl.constexpr, vocab: tl.constexpr,
    tile: tl.constexpr,
):  # fmt: skip
    """The highest floor, from `least` up, that keeps `target` tokens, or that much weight.

    It bisects the `peaks` first, which takes no pass over the logits. Where few tokens stay, nearly
    all are peaks, so the floor is that one or one of the next. Otherwise it bisects the logits too.
    """
    low, high = least, tl.full([], 0.0, tl.float32)
    while low < high:
        kept, above, below = _split((peaks - top) * scale, _middle(low, high), weighed)
        low, high = _narrowed(low, high, kept, above, below, target)
    high, steps = tl.full([], 0.0, tl.float32), tl.where(low > least, SINGLE_STEPS, 0)
    while low < high:
        pivot = tl.where(steps > 0, low, _middle(low, high))
        total = tl.full([tile], 0, tl.int64 if weighed else tl.int32)
        nearest_above = tl.full([tile], INFINITY, tl.float32)
        nearest_below = -nearest_above
        for first in tl.range(0, vocab, tile, num_stages=STAGES):
            its = _split(_scores(row, first, top, scale, vocab, tile), pivot, weighed)
            total += its[0]
            nearest_above = tl.minimum(nearest_above, its[1])
            nearest_below = tl.maximum(nearest_below, its[2])
        low, high = _narrowed(low, high, total, nearest_above, nearest_below, target)
        steps -= 1
    return low


@inline
def _passing(weights, target):
    """Where the running weight passes `target`, and how far into that weight."""
    before = running_sum(weights, 0) <= target
    return sum_of(before.to(tl.int32), 0), target - sum_of(tl.where(before, weights, 0), 0)


@inline
def _invert(row, top, scale, floor, sums, uniform, vocab: tl.constexpr, tile: tl.constexpr):
    """The token at which the running weight passes the share `uniform` of the whole."""
    whole = sum_of(sums, 0)
    nth, rest = _passing(sums, tl.minimum((uniform * whole.to(tl.float64)).to(tl.int64), whole - 1))
    scores = _scores(row, nth * tile, top, scale, vocab, tile)
    place, _ = _passing(_weights(scores, scores >= floor), rest)
    return nth * tile + place


@inline
def _log_weight(weights):
    return tl.log(sum_of(weights, 0).to(tl.float32) * (1 / ONE))


@inline
def _logprob(score, floor, log_weight):
    return tl.where(score >= floor, score - log_weight, -INFINITY).to(tl.float64)


@inline
def _store(out, token, score, floor, log_weight):
    tl.store(out, token.to(tl.float64))
    tl.store(out + 1, _logprob(score, floor, log_weight))


@inline
def _list(
    out, count, row, top, scale, floor, log_weight, vocab: tl.constexpr, tile: tl.constexpr,
    tiles: tl.constexpr,
):  # fmt: skip
    """The likeliest tokens, and of equals the lower id first. Each has one tile read again.

    Returns the mean of their finite scores. `out` may be None.
    """
    every, bests = tl.arange(0, tiles), tl.full([tiles], -INFINITY, tl.float32)
    for first in range(0, vocab, tile):
        best = max_of(_scores(row, first, top, scale, vocab, tile), 0)
        bests = tl.where(every == first // tile, best, bests)
    score, token = tl.full([], INFINITY, tl.float32), tl.full([], 0, tl.int32)
    total, finite = tl.full([], 0.0, tl.float32), tl.full([], 0.0, tl.float32)
    for done in range(0, count):
        best = max_of(bests, 0)
        nth = min_of(tl.where(bests == best, every, tiles), 0)
        scores = _scores(row, nth * tile, top, scale, vocab, tile)
        at = nth * tile + tl.arange(0, tile)
        unlisted = at > tl.where(best < score, -1, token)
        score, token = best, min_of(tl.where((scores == best) & unlisted, at, vocab), 0)
        left = (scores < score) | ((scores == score) & (at > token))
        bests = tl.where(every == nth, max_of(tl.where(left, scores, -INFINITY), 0), bests)
        total += tl.where(score > -INFINITY, score, 0.0)
        finite += tl.where(score > -INFINITY, 1.0, 0.0)
        if out is not None:
            _store(out + 2 * done, token, score, floor, log_weight)
    return total / finite


@inline
def _measure(out, wanted, row, top, vocab: tl.constexpr, tile: tl.constexpr, tiles: tl.constexpr):
    """The entropy of the raw logits, and after it their confidence."""
    weights, gaps = tl.full([tile], 0, tl.int64), tl.full([tile], 0, tl.int64)
    for first in range(0, vocab, tile):
        # Nothing below this has weight, and infinity times that would be a NaN.
        scores = tl.maximum(_scores(row, first, top, 1.0, vocab, tile), -64.0)
        shares = tl.exp(scores) * ONE
        weights += shares.to(tl.int64)
        gaps -= (shares * scores).to(tl.int64)
    log_weight = _log_weight(weights)
    mean_gap = sum_of(gaps, 0).to(tl.float32) / sum_of(weights, 0).to(tl.float32)
    tl.store(out, (log_weight + mean_gap).to(tl.float64))
    if (wanted & CONFIDENCE) != 0:
        mean = _list(None, CONFIDENCE_TOKENS, row, top, 1.0, 0.0, 0.0, vocab, tile, tiles)
        tl.store(out + 1, (log_weight - mean).to(tl.float64))


@triton.jit(do_not_specialize=["listed"])
def sample(
    out, logits, edited, table, listed, measured: tl.constexpr, vocab: tl.constexpr,
    tile: tl.constexpr, tiles: tl.constexpr,
):  # fmt: skip
    """`edited` may be None. `out` is as `Backend.sample` says, with `listed` likely tokens."""
    index = tl.program_id(0).to(tl.int64)
    pairs = 1 + listed + (MEASURE_PAIRS if measured else 0)
    record, out = table + index * WIDTH, out + index * 2 * pairs
    scale, floor = tl.load(record + SCALE).to(tl.float32), tl.load(record + FLOOR).to(tl.float32)
    top_k, top_p = tl.load(record + TOP_K), tl.load(record + TOP_P)
    raw_row = logits + index * vocab
    raw_top, token, peaks = _largest(raw_row, vocab, tile)
    if edited is None:
        row, top = raw_row, raw_top
    else:
        row = edited + index * vocab
        top, token, peaks = _largest(row, vocab, tile)

    if (tl.abs(top) < INFINITY) & (tl.abs(raw_top) < INFINITY):
        lowest = tl.full([], -INFINITY, tl.float32)
        cut = lowest
        if top_k > 0:
            cut = _cut(row, peaks, top, scale, cut, top_k, False, vocab, tile)
        if tl.load(record + MIN_P_FIRST) != 0:
            cut = tl.maximum(cut, floor)
        if top_p < 1:
            whole = sum_of(_sums(row, top, scale, cut, vocab, tile, tiles), 0).to(tl.float64)
            # The likeliest token always stays.
            wanted_weight = tl.maximum(top_p * whole, ONE)
            cut = _cut(row, peaks, top, scale, cut, wanted_weight, True, vocab, tile)
        floor = tl.maximum(floor, cut)

        sums = _sums(row, top, scale, floor, vocab, tile, tiles)
        if tl.load(record + TOKEN) >= 0:
            token = tl.load(record + TOKEN).to(tl.int32)
        elif tl.load(record + TEMPERATURE) > 0:
            token = _invert(row, top, scale, floor, sums, tl.load(record + UNIFORM), vocab, tile)
        if measured:
            measures, wanted = out + 2 * (1 + listed), tl.load(record + MEASURES).to(tl.int32)
            score = (tl.load(row + token) - top) * scale
            tl.store(measures, _logprob(score, floor, _log_weight(sums)))
            if (wanted & (ENTROPY | CONFIDENCE)) != 0:
                _measure(measures + 1, wanted, raw_row, raw_top, vocab, tile, tiles)
        if tl.load(record + RAW) != 0:
            if (scale != 1) | (floor > lowest) | (edited is not None):
                sums = _sums(raw_row, raw_top, 1.0, lowest, vocab, tile, tiles)
            row, top, scale, floor = raw_row, raw_top, tl.full([], 1.0, tl.float32), lowest
        log_weight = _log_weight(sums)
        _store(out, token, (tl.load(row + token) - top) * scale, floor, log_weight)
        count = tl.minimum(tl.load(record + TOP_LOGPROBS).to(tl.int32), listed)
        if count > 0:
            _list(out + 2, count, row, top, scale, floor, log_weight, vocab, tile, tiles)
    else:
        tl.store(out, token.to(tl.float64))
        tl.store(out + 1, tl.full([], float("nan"), tl.float64))
