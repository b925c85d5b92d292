"""The flags of `vllm serve` that trainers' guides name, most of which change nothing here."""

import argparse
import json
from typing import Any

from kvfork.arguments.checks import integer

# What they turn on is always on.
_TAKEN = ("--enable-lora", "--enable-scale-out", "--enable-auto-tool-choice")
_REFUSED = {
    "--weight-transfer-config": "vLLM's NCCL transfer is not supported. Give --admin, and send "
    "an adapter, a folder, or a stream from kvfork.ServerClient",
    "--gpu-memory-utilization": "give the pool's size with --kv-memory",
    "--kv-cache-dtype": "use --kv-dtype",
    "--enable-prefix-caching": "the prefix cache is on by default",
    "--no-enable-prefix-caching": "use --no-prefix-cache",
    "--enforce-eager": "--backend triton runs without graphs",
    "--speculative-config": "use --speculate",
    "--tool-call-parser": "the format of calls is read from the chat template",
    "--trust-remote-code": "a model's own code is never run",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        [flag] = self.option_strings
        parser.error(f"{flag} is vLLM's, and is not taken: {_REFUSED[flag]}")


def add(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    for flag in _TAKEN:
        parser.add_argument(flag, action="store_true", **hidden)
    for flag in ("--max-lora-rank", "--max-loras", "--max-cpu-loras"):
        parser.add_argument(flag, type=int, **hidden)
    parser.add_argument("--tensor-parallel-size", type=_one, **hidden)
    parser.add_argument("--data-parallel-size", type=int, **hidden)
    for flag in _REFUSED:
        parser.add_argument(flag, nargs="?", action=_Refuse, **hidden)


def check(args: argparse.Namespace, model: str) -> None:
    """Before the model loads. Room for adapters need not be set aside, so any that fits will do."""
    from kvfork.models.lora import MAX_LORA_RANK, MAX_LORAS  # It imports torch.

    most = {"max_lora_rank": MAX_LORA_RANK, "max_loras": MAX_LORAS, "max_cpu_loras": MAX_LORAS}
    for name in most.keys() & vars(args):
        integer(f"--{name.replace('_', '-')}", getattr(args, name), 1, most[name])
    if (size := integer("--data-parallel-size", getattr(args, "data_parallel_size", 1), 1)) > 1:
        if args.workers not in (None, size):
            raise ValueError("give --workers or --data-parallel-size, not both")
        args.workers, args.ray = size, args.ray or "local"
    names = [model]
    for name, _ in args.lora_modules:
        if name in names:
            raise ValueError(f"--lora-modules: another model is called {name!r} already")
        names.append(name)


def lora_module(text: str) -> tuple[str, str]:
    """vLLM has two ways to write one."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            module = json.loads(text)
            name, path = str(module["name"]), str(module["path"])
        except (ValueError, KeyError):
            name = ""
    if not (name and path):
        raise argparse.ArgumentTypeError(f'expected NAME=PATH or {{"name", "path"}}, not {text!r}')
    return name, path


def _one(text: str) -> int:
    if text != "1":
        raise argparse.ArgumentTypeError(
            "must be 1: the model must fit one device. For a copy on each, give --ray --workers N"
        )
    return 1
