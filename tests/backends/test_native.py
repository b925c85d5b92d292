"""The native decoder with no engine above it: equal bits, and what it refuses."""

import random
from dataclasses import dataclass, replace
from itertools import count, pairwise

import numpy as np
import pytest
import torch
from by_hand import batch_from
from decoder_cases import expected_logprobs, pieces_of, spec_of_case
from families import BEYOND_LLAMA, saved
from tiny import VOCAB, prompt_of, reference

from kvfork.backends.cpu.platform import NativePlatform
from kvfork.backends.layout import CacheShape
from kvfork.models.cache import caches_of
from kvfork.models.pieces import Piece
from kvfork.models.spec import Activation, MlpSpec, weights_in
from kvfork.scheduler.kinds import Kind

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PROMPT, LENGTH = 240, 290  # A whole number of blocks of each size; past the first span of keys.
LINES = [prompt_of(PROMPT) + prompt_of(LENGTH - PROMPT, line) for line in range(3)]


class Forks:
    """Runs `LINES`, which share their prompt, in a cache that is NaN wherever they do not write."""

    def __init__(self, name, isa, dtype, block_size, threads):
        spec, self.size = spec_of_case(name), block_size
        self.blocks = 1 + len(LINES) * -(-LENGTH // block_size)
        shape = CacheShape(caches_of(spec), self.blocks, block_size, dtype)
        self.bytes, platform = shape.bytes, NativePlatform(isa, threads)
        self.states = self.bytes.state and 8
        room = self.states and self.states * self.bytes.state // self.bytes.block
        shape = replace(shape, num_blocks=2 * self.blocks + room)
        self.regions = platform.layout(shape).regions
        self.model = platform.open_native(spec, shape).model
        pieces = list(pieces_of(name, spec))
        self.model.load(piece._replace(tensor=piece.tensor * torch.nan) for piece in pieces)
        for first in range(0, self.blocks, self.states or self.blocks):
            some = range(self.blocks)[first:][: self.states or None]
            self.forward([([0] * block_size, 0, 0, [b], [0, i]) for i, b in enumerate(some)])
        self.model.load(pieces)

    def forward(self, chunks, rng=None):
        """A chunk is its tokens, first position, outputs, table, and states before and after."""
        seen, segments = set(), []
        for tokens, start, _, table, (before, after) in chunks:
            gone = max(0, start + 1 - self.bytes.window) // self.size
            seen.update(table[gone:])
            cuts = {0, len(tokens), *(rng.choices(range(len(tokens)), k=2) if rng else [])}
            for a, b in pairwise(sorted(cuts)):
                segments.append((b - a, after if a else before, after))
        segments = np.int32(segments)
        segments[:, 1:] = self.addresses(Kind.STATE, segments[:, 1:])
        self.model.forward(
            batch_from(
                [token for chunk in chunks for token in chunk[0]],
                [(start, len(tokens), wanted) for tokens, start, wanted, *_ in chunks],
                [chunk[3] for chunk in chunks],
                segments,
                {
                    Kind.FULL: int,
                    Kind.WINDOW: lambda b: self.addresses(Kind.WINDOW, b * (b in seen)),
                },
            )
        )

    def addresses(self, kind, numbers):
        return (self.regions[kind].capacity if kind in self.regions else 0) - 1 - np.int32(numbers)

    def run(self, rng=None):
        """Logits by line and position. With no `rng`, of all rows and with the fewest steps."""
        found, shared = {}, PROMPT // self.size
        own = -(-LENGTH // self.size) - shared
        for lines, first, end in (([0], 0, PROMPT), (range(len(LINES)), PROMPT, LENGTH)):
            done = dict.fromkeys(lines, first)
            while waiting := [line for line in done if done[line] < end]:
                chunks, keys = [], []
                for line in rng.sample(waiting, rng.randint(1, len(waiting))) if rng else waiting:
                    start = done[line]
                    stop = done[line] = min(end, start + rng.choice([1, 1, 7, 70])) if rng else end
                    wanted = rng.choice([0, 1, stop - start]) if rng else stop - start
                    blocks = range(-(-stop // self.size))
                    table = [1 + b + (b >= shared) * line * own for b in blocks]
                    states = [(start > PROMPT) * (1 + line), (stop > PROMPT) * (1 + line)]
                    chunks.append((LINES[line][start:stop], start, wanted, table, states))
                    keys += [(line, position) for position in range(stop - wanted, stop)]
                self.forward(chunks, rng)
                found |= zip(keys, self.model.logits(0, len(keys)).clone(), strict=True)
        return found


@pytest.mark.parametrize("name", ["mistral", "ministral3", *BEYOND_LLAMA])
@pytest.mark.grid(21)
def test_no_bit_depends_on_batch_chunk_segment_block_size_or_threads(isa, name):
    seeds = count()
    for dtype in DTYPES:
        whole = Forks(name, isa, dtype, 16, 1).run()
        if dtype == torch.float32:
            found = torch.stack([whole[0, at] for at in range(LENGTH)]).log_softmax(1)
            assert (found - expected_logprobs(name, tuple(LINES[0]))).abs().max() < 1e-3
        for block_size, threads in ((5, 3), (48, 2)):
            cut = Forks(name, isa, dtype, block_size, threads).run(random.Random(next(seeds)))
            assert len(cut) > 20
            assert torch.equal(torch.stack([*cut.values()]), torch.stack([whole[k] for k in cut]))


def decoder_of(isa, spec):
    shape = CacheShape(caches_of(spec), 32, 16, torch.float32)
    return NativePlatform(isa, 1).open_native(spec, shape).model


def one_chunk(tokens, segments=None, start=0):
    return batch_from(tokens, [(start, len(tokens), 1)], [[0]], segments or None)


def test_a_step_reads_only_the_experts_that_its_rows_chose(isa):
    spec = spec_of_case("qwen3_moe")
    decoder = decoder_of(isa, spec)
    decoder.load(pieces_of("qwen3_moe", spec))
    decoder.forward(one_chunk([5]))
    assert decoder.experts_used == 3 + 3
    decoder.forward(one_chunk(prompt_of(16)))
    assert 3 + 3 < decoder.experts_used <= 7 + 3  # The last layer has only the output row.


def test_tiled_value_heads_are_the_same_heads_in_another_order(isa):
    spec, tokens = spec_of_case("qwen3_5"), prompt_of(16)
    mixer, tensors = spec.layers[0].mixer, reference(saved("qwen3_5")).state_dict()
    for weight in weights_in(replace(mixer, norm=None)):
        tensor = tensors[weight.name] = tensors[weight.name].clone()
        outputs = tensor.T if weight == mixer.output.weight else tensor
        heads = outputs[-mixer.gate.outputs :].unflatten(0, (mixer.value_heads, -1))
        heads[[1, 2]] = heads[[2, 1]]
    first = replace(spec.layers[0], mixer=replace(mixer, tiled=True))
    decoder = decoder_of(isa, replace(spec, layers=(first, *spec.layers[1:])))
    decoder.load(Piece(name, tensors[name]) for name in spec.weights)
    decoder.forward(one_chunk(tokens, [(9, 1, 2), (7, 2, 2)]))
    expected = expected_logprobs("qwen3_5", tuple(tokens))[-1]
    assert (decoder.logits(0, 1).log_softmax(1) - expected).abs().max() < 1e-3


def test_the_decoder_checks_what_it_is_handed(isa):
    spec = spec_of_case("lfm2")
    decoder = decoder_of(isa, spec)
    matrix, norm = spec.embedding.weight.name, spec.norm.weight.name
    for call, message in [
        (lambda: decoder.load([Piece(matrix, torch.zeros(2, spec.hidden), VOCAB - 1)]), "shape"),
        (lambda: decoder.load([Piece(matrix, torch.zeros(2, 3))]), "shape"),
        (lambda: decoder.load([Piece(norm, torch.zeros(3))]), "shape"),
        (lambda: decoder.forward(one_chunk([VOCAB], [(1, 1, 1)])), "vocabulary"),
        (lambda: decoder.forward(replace(one_chunk([1], [(1, 1, 1)]), tokens=np.int32([1, 2]))),
         "tokens"),
        (lambda: decoder.forward(one_chunk([1])), "segments"),
        (lambda: decoder.forward(one_chunk([1], [(2, 1, 1)])), "segments"),
        (lambda: decoder.forward(one_chunk([1], [(1, 1, 1)] * 2)), "segments"),
        (lambda: decoder.forward(one_chunk([1], [(1, 1, 10**6)])), "address"),
        (lambda: decoder.forward(one_chunk([1], [(1, -1, 1)], start=1)), "address"),
        (lambda: decoder.logits(0, 1), "output rows"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            call()


def test_what_the_kernels_do_not_know_is_refused_by_name(isa):
    @dataclass(frozen=True)
    class Newer(MlpSpec):
        sparsity: float = 0.5

    spec = spec_of_case("llama2")
    layer = spec.layers[0]
    for mlp, name in [
        (Newer(**vars(layer.mlp)), "sparsity"),
        (replace(layer.mlp, activation=Activation("relu")), "relu"),
    ]:
        with pytest.raises(ValueError, match=f"do not know {name}"):
            decoder_of(isa, replace(spec, layers=(replace(layer, mlp=mlp),)))
