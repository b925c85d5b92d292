"""Replay a trace through the scheduler, to see how much cache it needs and what sharing saves."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from kvfork.frontends.cli.terminal import printable


def configure(parser: argparse.ArgumentParser) -> None:
    # Flags that are not given stay out of the call, so `kvfork.plan` alone holds the defaults.
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("trace", nargs="?", help="CSV or JSON Lines, gzipped or not, or Parquet")
    parser.add_argument(
        "--policy", **_several(str), help="unshared, cow, cow+prefix (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--report", metavar="FILE", help="also write an HTML page with charts")

    add = parser.add_argument_group("the model").add_argument
    add("--model", help="a hub id, a folder, a config.json or a GGUF file")
    add("--quantization", help="int8, int4 or fp8: for the size of the weights")
    add("--kv-dtype", help="bfloat16 (default), float16, float32, fp8 or int8")
    add("--tensor-parallel-size", type=int, metavar="N", help="devices (default 1)")
    add("--kv-bytes-per-token", type=int, metavar="N", help="on one device, in place of a model")

    add = parser.add_argument_group(
        "the server", "A list, as in --n 1,4,16, gives a run each."
    ).add_argument
    add("--n", **_several(int), help="samples for a request with no n of its own (default 1)")
    add("--block-size", **_several(int), help="tokens in a block (default 16)")
    add(
        "--kv-memory",
        **_several(str),
        help="per device, without weights: 40GiB (default: no limit)",
    )
    add("--num-blocks", **_several(int), help="in place of --kv-memory")
    add("--workers", **_several(int), help="engines, each with a pool of that size (default 1)")
    add(
        "--step-ms",
        **_several(float),
        help="the time of a step, or of an output token (default 25)",
    )
    add("--max-batch-tokens", type=int, metavar="N", help="tokens in a step (default 8192)")
    add("--max-num-seqs", type=int, metavar="N", help="sequences in a step (default: no limit)")

    add = parser.add_argument_group("the traffic").add_argument
    add("--request-rate", type=float, metavar="R", help="mean requests a second")
    add("--prompt-length", type=int, metavar="N", help="with no trace: tokens in each prompt")
    add("--output-length", type=int, metavar="N", help="with no trace: tokens in each sample")
    add("--requests", type=int, metavar="N", help="with no trace: how many (default 1)")

    add = parser.add_argument_group("a trace in another form").add_argument
    add("--time-column", metavar="NAME", help="arrival times: numbers, or dates with times")
    add("--prompt-column", metavar="NAME", help="prompt lengths")
    add("--output-column", metavar="NAME", help="output lengths, or lists of them")
    add("--n-column", metavar="NAME", help="numbers of samples")
    add("--hash-ids-column", metavar="NAME", help="lists of ids that identify a prompt's parts")
    add("--time-unit", metavar="UNIT", help="s, ms, us or ns")
    add("--hash-block-size", type=int, metavar="N", help="tokens for each hash id (default 512)")


def run(args: argparse.Namespace) -> None:
    from kvfork.planner import plan

    options = {name: value for name, value in vars(args).items() if name not in ("command", "json")}
    result = plan(**options, progress=True)
    print(json.dumps(result, indent=2) if "json" in args else printable(str(result)))


def _several(convert: Callable[[str], object]) -> dict[str, Any]:
    """Options for a flag that takes a list with commas, and may be repeated."""

    def parse(text: str) -> list[object]:
        try:
            return [convert(part.strip()) for part in text.split(",")]
        except ValueError:
            kind = "integers" if convert is int else "numbers"
            raise argparse.ArgumentTypeError(f"expected {kind} like 1,4,16, not {text!r}") from None

    return {"type": parse, "action": "extend", "metavar": "LIST"}
