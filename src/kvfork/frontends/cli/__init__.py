"""The `kvfork` command. Each module here is one subcommand, with `configure` and `run`."""

import argparse
import os
import re
import sys
from importlib.metadata import version
from typing import NoReturn

from kvfork.arguments.names import suggestion
from kvfork.frontends.cli import batch, grade, plan, sample, serve, simulate
from kvfork.frontends.cli.terminal import printable

COMMANDS = {
    "sample": sample,
    "simulate": simulate,
    "plan": plan,
    "batch": batch,
    "grade": grade,
    "serve": serve,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if valueless := re.fullmatch(r"argument (--[\w-]+)\S*: expected one argument", message):
            message += f". For one that begins with a dash, write {valueless[1]}=VALUE"
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def _joined(words: list[str], usage: str) -> list[str]:
    """argparse takes a value such as the pattern `-?[0-9]+` for a flag, unless it follows `=`."""
    flags, valued = re.findall(r"-[\w-]+", usage), re.findall(r"(--[\w-]+)\s+[A-Z{]", usage)
    joined = words[:1]
    for at, word in enumerate(words[1:], 1):
        if word == "--":
            return joined + words[at:]
        is_flag = word in flags or re.match(r"--[a-z]", word)
        if joined[-1] in valued and word.startswith("-") and not is_flag:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def main(argv: list[str] | None = None) -> int:
    parser = _Parser(prog="kvfork", description="fork() for a language model's KV cache")
    parser.add_argument("--version", action="version", version=f"kvfork {version('kvfork')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] not in COMMANDS and (near := suggestion(words[0], COMMANDS)):
        parser.error(f"there is no command {words[0]!r}{near}")
    if words and words[0] in COMMANDS:
        words = _joined(words, commands.choices[words[0]].format_usage())
    args, unknown = parser.parse_known_args(words)
    if unknown:
        flags = re.findall(r"--[\w-]+", commands.choices[args.command].format_usage())
        near = next(filter(None, (suggestion(one.split("=")[0], flags) for one in unknown)), "")
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{near}")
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
