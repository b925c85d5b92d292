"""The `kvfork` command. Each module here is one subcommand, with `configure` and `run`."""

import argparse
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from kvfork.cli import batch, plan, sample, serve, simulate
from kvfork.cli.terminal import printable

COMMANDS = {
    "sample": sample,
    "simulate": simulate,
    "plan": plan,
    "batch": batch,
    "serve": serve,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def main(argv: list[str] | None = None) -> int:
    parser = _Parser(prog="kvfork", description="fork() for a language model's KV cache")
    parser.add_argument("--version", action="version", version=f"kvfork {version('kvfork')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        status: int | None = COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, MemoryError, FloatingPointError) as error:
        line = printable(" ".join(str(error).split()) or type(error).__name__)
        print(f"kvfork {args.command}: error: {line}", file=sys.stderr)
        return 1
    return status or 0
