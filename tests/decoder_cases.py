"""A small fork tree through a backend's decoder, in batches made by hand, against transformers."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, pairwise

import numpy as np
import torch
from by_hand import batch_from, run
from families import saved
from tiny import prompt_of, reference

from kvfork.backends.layout import CacheShape
from kvfork.models.cache import caches_of
from kvfork.models.families import spec_of_loaded
from kvfork.models.pieces import Piece
from kvfork.sampling.metadata import SamplingMetadata
from kvfork.scheduler.kinds import Kind

BLOCK, BLOCKS, STATES = 4, 48, 12
UNUSED = 0  # A block and a state that no sequence is given.


@cache
def spec_of_case(name):
    return spec_of_loaded(reference(saved(name)).config)


def pieces_of(name, spec):
    """Each matrix comes in two."""
    for key, tensor in reference(saved(name)).state_dict().items():
        if key in spec.weights:
            cut = len(tensor) // 3 if spec.weights[key][0].matrix else 0
            yield from [Piece(key, tensor[:cut])] if cut else []
            yield Piece(key, tensor[cut:], cut)


@cache
def expected_logprobs(name, tokens):
    with torch.no_grad():
        return reference(saved(name))(torch.tensor([tokens])).logits[0].log_softmax(1)


def expected_states(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0]


@dataclass
class Line:
    tokens: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    state: int = UNUSED


class Tree:
    """Plays the scheduler's part. Its blocks and states are numbered apart from their addresses."""

    def __init__(self, platform, name, spec=None, dtype=torch.float32):
        self.name, self.spec = name, spec or spec_of_case(name)
        shape = CacheShape(caches_of(self.spec), BLOCKS, BLOCK, dtype)
        self.bytes = shape.bytes
        if self.bytes.state:
            shape = replace(
                shape, num_blocks=BLOCKS + STATES * self.bytes.state // self.bytes.block
            )
        self.regions = platform.layout(shape).regions
        self.paged = [kind for kind in self.regions if kind is not Kind.STATE]
        self.runner = platform.open_native(self.spec, shape)
        self.blocks, self.states, self.copies, self.errors = count(1), count(1), [], []

    def poison(self):
        """Fill every address in use with NaN, by way of the weights, which any backend allows."""
        self.runner.model.load(
            piece._replace(tensor=piece.tensor * torch.nan)
            for piece in pieces_of(self.name, self.spec)
        )
        lines = [Line([5] * BLOCK, [block]) for block in range(BLOCKS)]
        segments = [(BLOCK, *[self.address(Kind.STATE, state)] * 2) for state in range(STATES)]
        size = STATES if self.bytes.state else BLOCKS
        for first in range(0, BLOCKS, size):
            batch = self.batch([(line, 0, 0) for line in lines[first : first + size]], segments)
            run(self.runner, batch)

    def address(self, kind, number):
        if kind is Kind.FULL or kind not in self.regions:
            return number * 5 % BLOCKS
        return self.regions[kind].capacity - 1 - number

    def fork(self, line):
        blocks = line.blocks.copy()
        if len(line.tokens) % BLOCK:
            blocks[-1] = next(self.blocks)
            for kind in self.paged:
                self.copies.append(
                    (kind, *(self.address(kind, b[-1]) for b in (line.blocks, blocks)))
                )
        return Line(line.tokens.copy(), blocks, line.state)

    def step(self, *work, in_place=False, outputs=True):
        """Each piece of work is a line, and the lengths of the segments that it grows by."""
        chunks, segments = [], []
        for line, *lengths in work:
            chunks.append((line, len(line.tokens), sum(lengths) * outputs))
            line.tokens += prompt_of(sum(lengths), (len(self.errors), len(chunks)))
            while len(line.blocks) * BLOCK < len(line.tokens):
                line.blocks.append(next(self.blocks))
            states = [line.state]
            for index in range(len(lengths)):
                states.append(states[-1] if in_place or index % 2 else next(self.states))
            line.state, addresses = (
                states[-1],
                [self.address(Kind.STATE, state) for state in states],
            )
            segments += [(n, *pair) for n, pair in zip(lengths, pairwise(addresses), strict=True)]
        rows = list(range(sum(wanted for _, _, wanted in chunks)))
        batch, metadata = self.batch(chunks, segments), [SamplingMetadata()] * bool(rows)
        _, self.read = run(self.runner, batch, metadata, self.copies, logits=rows, hidden=rows)
        self.copies = []
        if rows:
            found = torch.stack(self.read["logits"]).log_softmax(1).cpu()
            expected = [expected_logprobs(self.name, tuple(c[0].tokens))[c[1] :] for c in chunks]
            self.errors.append((found - torch.cat(expected)).abs().max())

    def batch(self, chunks, segments):
        seen = {
            block
            for line, start, _ in chunks
            for block in line.blocks[max(0, start - self.bytes.window + 1) // BLOCK :]
        }
        addresses = {
            Kind.FULL: lambda block: self.address(Kind.FULL, block),
            Kind.WINDOW: lambda block: self.address(
                Kind.WINDOW, block if block in seen else UNUSED
            ),
        }
        return batch_from(
            [token for line, start, _ in chunks for token in line.tokens[start:]],
            [(start, len(line.tokens) - start, wanted) for line, start, wanted in chunks],
            [line.blocks for line, _, _ in chunks],
            segments if self.bytes.state else None,
            {kind: addresses[kind] for kind in self.paged},
        )

    def move(self, line):
        """A line with the same cache in fresh addresses, by way of records."""
        moved = Line(line.tokens.copy(), [next(self.blocks) for _ in line.blocks])
        moved.state = next(self.states)
        for kind in self.regions:
            at = np.arange(1 if kind is Kind.STATE else len(line.tokens), dtype=np.int32)
            old, new = (
                np.int32([one.state] if kind is Kind.STATE else one.blocks)[at // BLOCK]
                for one in (line, moved)
            )
            records = self.runner.read(kind, self.address(kind, old), at % BLOCK)
            self.runner.write(kind, self.address(kind, new), at % BLOCK, records)
        return moved

    def grow(self, long=75):
        """The largest error of any logprob or final state, which is NaN if one is."""
        self.runner.model.load(pieces_of(self.name, self.spec))
        root, other = Line(), Line()
        self.step((root, 2, 1, 3), (other, 1), outputs=False)
        early = self.fork(root)
        self.step((root, long, 5, 1), (other, 3))
        a, b = self.fork(root), self.fork(root)
        self.step((a, 1), (early, 4), (b, 3), (root, 1))
        other = self.move(other)
        self.step((b, 1), (other, 1), (a, 1), (early, 1), (root, 1), in_place=True)
        states = expected_states(reference(saved(self.name)), early.tokens)[-1]
        self.errors.append((self.read["hidden"][3].cpu() - states).abs().max())
        return torch.stack(self.errors).max().item()
