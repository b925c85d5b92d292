"""Random fork trees through a backend, against dense attention."""

import random

import torch
from by_hand import batch_from

from kvfork.backends.base import AttentionParams
from kvfork.backends.layout import CacheShape
from kvfork.models.cache import KeysValues
from kvfork.scheduler.scheduler import Scheduler
from kvfork.scheduler.sequence import Caller, Request, Sequence


def shape_of(layers, kv_heads, head_size, num_blocks, block_size, dtype):
    """A cache whose layers all keep full blocks."""
    return CacheShape((KeysValues(kv_heads, head_size),) * layers, num_blocks, block_size, dtype)


def batch_of(chunks, block_size):
    """`chunks` are (table, start, stop)."""
    return batch_from(
        [0] * sum(stop - start for _, start, stop in chunks),
        [(start, stop - start, 1) for _, start, stop in chunks],
        [table[: -(-stop // block_size)] for table, _, stop in chunks],
    )


def dense(q, k, v, params):
    """The last queries of a sequence against all of its keys, in float64."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    ages = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores[:, (ages < 0) | (ages >= (params.window or len(k)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).float()


def check_random_tree(
    make_backend, seed, dtype, tolerance, head_sizes=(6, 16, 64, 80, 128), root=600
):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, kv_heads, group = rng.choice([1, 3, 16, 32]), rng.randint(1, 2), rng.choice([1, 3, 8])
    head_size, blocks = rng.choice(head_sizes), 4096 // size
    params = AttentionParams(rng.uniform(0.5, 2) / head_size**0.5, *rng.choice(
        [(None, None), (None, None), (1, None), (37, 2.0), (300, None), (None, 30.0)]
    ))  # fmt: skip
    backend = make_backend(shape_of(2, kv_heads, head_size, blocks, size, dtype))

    def attend(chunks, q, k, v):
        backend.prepare(batch_of(chunks, size))
        return backend.attend(1, *(x.to(backend.device) for x in (q, k, v)), params).cpu()

    # What blocks held before must not show.
    poison = torch.full((size * blocks, kv_heads, head_size), torch.nan)
    attend([([b], 0, size) for b in range(blocks)], poison.repeat(1, group, 1), poison, poison)

    def fresh(count):
        values = torch.randn(count, kv_heads * (group + 2), head_size)
        return values.to(dtype).float()

    scheduler = Scheduler(blocks, size, rng.choice([50, 512]), prefix_cache=False)
    history = {
        Sequence(count): fresh(count) for count in (rng.randint(1, root), rng.randint(1, 40))
    }
    for _ in range(4):
        for sequence in history:
            scheduler.add(sequence, scheduler.open(Request(), Caller()))
        while scheduler.busy:
            step = scheduler.schedule()
            if step.copies:
                backend.copy_blocks(step.copies)
            heads = [kv_heads * group, kv_heads, kv_heads]
            rows = torch.cat([history[s][start:stop] for s, start, stop in step.chunks])
            chunks = [(scheduler.pool.blocks(s.last_block), *span) for s, *span in step.chunks]
            found = attend(chunks, *rows.split(heads, 1))
            expected = []
            for sequence, start, stop in step.chunks:
                q, k, v = history[sequence][:stop].split(heads, 1)
                expected.append(dense(q[start:], k, v, params))
            torch.testing.assert_close(found, torch.cat(expected), atol=tolerance, rtol=0)
            scheduler.commit(step)
            for sequence, _, stop in step.chunks:
                if stop == sequence.length:
                    scheduler.close(sequence.request)
        for parent in rng.sample(list(history), 2):
            children = [Sequence(parent.length) for _ in range(rng.randint(1, 4))]
            scheduler.fork(parent, children, parent.length)
            history |= dict.fromkeys(children, history[parent])
        for sequence, values in history.items():
            history[sequence] = torch.cat([values, fresh(rng.choice([1, 1, 1, 20, 45]))])
            sequence.length = len(history[sequence])
