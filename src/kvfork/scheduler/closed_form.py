"""What n samples of one prompt take, worked out without a pool."""

from collections.abc import Iterable
from typing import TypedDict

from kvfork.arguments.checks import integer


class Memory(TypedDict):
    """Blocks that the samples of one prompt take, with and without sharing."""

    total_physical_blocks: int
    total_logical_blocks: int
    shared_prompt_blocks: int
    cow_events: int
    new_generation_blocks: int
    memory_saved_pct: float


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def memory_figures(*, physical: int, logical: int, shared: int, copies: int, new: int) -> Memory:
    return Memory(
        total_physical_blocks=physical,
        total_logical_blocks=logical,
        shared_prompt_blocks=shared,
        cow_events=copies,
        new_generation_blocks=new,
        memory_saved_pct=round(100 * (1 - physical / logical), 2) if logical else 0.0,
    )


def cow_memory_simulator(
    prompt_length: int, num_sequences: int, gen_lengths: Iterable[int], block_size: int
) -> Memory:
    """Count the blocks of `num_sequences` forks of a prompt that write `gen_lengths` tokens."""
    prompt_length = integer("prompt_length", prompt_length, 0)
    num_sequences = integer("num_sequences", num_sequences, 1)
    block_size = integer("block_size", block_size, 1)
    if isinstance(gen_lengths, str | bytes) or not isinstance(gen_lengths, Iterable):
        raise TypeError(f"gen_lengths must be a list of integers, not {gen_lengths!r}")
    lengths = [
        g if type(g) is int and g >= 0 else integer(f"gen_lengths[{i}]", g, 0)
        for i, g in enumerate(gen_lengths)
    ]
    if len(lengths) != num_sequences:
        raise ValueError(
            f"gen_lengths has {len(lengths)} entries, but num_sequences is {num_sequences}"
        )

    prompt_blocks = blocks_for(prompt_length, block_size)
    logical = sum(blocks_for(prompt_length + g, block_size) for g in lengths)
    new = logical - num_sequences * prompt_blocks
    writers = num_sequences - lengths.count(0)
    # The partial block's last holder writes in place, so at most n - 1 sequences copy it.
    copies = min(writers, num_sequences - 1) if prompt_length % block_size else 0
    return memory_figures(
        physical=prompt_blocks + copies + new,
        logical=logical,
        shared=prompt_length // block_size,
        copies=copies,
        new=new,
    )
