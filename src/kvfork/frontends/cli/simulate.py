"""Count and draw the blocks that n samples of one prompt take, without a model."""

import argparse
import json

from kvfork.frontends.cli.options import integers
from kvfork.scheduler.closed_form import blocks_for, cow_memory_simulator

MAX_ROWS = 32


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt-length", type=int, required=True, help="tokens in the prompt")
    parser.add_argument(
        "--gen-lengths", type=integers, required=True, help="tokens each sequence writes: 20,30,10"
    )
    parser.add_argument("--num-sequences", type=int, help="default: one per length")
    parser.add_argument("--block-size", type=int, default=16, help="tokens in a block (default 16)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    count = len(args.gen_lengths) if args.num_sequences is None else args.num_sequences
    memory = cow_memory_simulator(args.prompt_length, count, args.gen_lengths, args.block_size)
    if args.json:
        print(json.dumps(memory))
        return
    print(_draw(args.prompt_length, args.gen_lengths, args.block_size, memory["cow_events"]))
    print()
    for name, value in memory.items():
        print(f"{name:<23}{value:>12,}")


def _draw(prompt_length: int, lengths: list[int], block_size: int, copies: int) -> str:
    """The block ids that a pool hands out when the sequences write one after another."""
    full = prompt_length // block_size
    prompt_blocks = unused = blocks_for(prompt_length, block_size)
    rows = [("sequence", "shared prompt blocks", "partial prompt block", "new blocks")]
    for index, length in enumerate(lengths[:MAX_ROWS]):
        if full == prompt_blocks:
            partial = "-"
        elif length and copies:
            partial = f"[{unused}] copy of [{full}]"
            unused, copies = unused + 1, copies - 1
        else:
            partial = f"[{full}] written in place" if length else f"[{full}] not written"
        new = blocks_for(prompt_length + length, block_size) - prompt_blocks
        rows.append((str(index), _run(0, full), partial, _run(unused, new)))
        unused += new
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(lengths) > MAX_ROWS:
        lines.append(f"... and {len(lengths) - MAX_ROWS:,} more sequences")
    return "\n".join(lines)


def _run(first: int, count: int) -> str:
    if count > 8:
        return f"[{first}][{first + 1}] ... [{first + count - 1}]"
    return "".join(f"[{block}]" for block in range(first, first + count)) or "-"
