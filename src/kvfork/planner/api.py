"""`kvfork.plan`: check the arguments, replay each setting, and hand the plan over."""

import os
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from kvfork.arguments.checks import flag, integer, number, optional
from kvfork.arguments.names import advising
from kvfork.arguments.sizes import parse_bytes
from kvfork.models.quantization import QUANTIZATIONS
from kvfork.planner.cache_size import PRECISIONS, CacheSize
from kvfork.planner.cells import TIME_UNITS
from kvfork.planner.configs import cache_size
from kvfork.planner.curves import make_curves
from kvfork.planner.metrics import POLICIES, ReplaySettings
from kvfork.planner.runs import run_all
from kvfork.planner.summary import Plan, as_dict, as_text
from kvfork.planner.traces import Trace, TraceSchema, read_trace
from kvfork.planner.traffic import MAX_LENGTH, MAX_SAMPLES, Traffic, at_rate, describe
from kvfork.scheduler.kinds import CacheBytes
from kvfork.scheduler.router import MAX_WORKERS

MAX_RUNS = 1000

_T = TypeVar("_T")


class PlanResult(dict[str, Any]):
    """The data of `kvfork plan --json`. Printing it gives the command's table."""

    text = ""

    def __str__(self) -> str:
        return self.text


@advising
def plan(
    trace: Trace | None = None,
    model: str | os.PathLike[str] | None = None,
    *,
    n: int | Iterable[int] = 1,
    block_size: int | Iterable[int] = 16,
    kv_memory: int | str | Iterable[int | str] | None = None,
    num_blocks: int | Iterable[int] | None = None,
    workers: int | Iterable[int] = 1,
    kv_dtype: str = "bfloat16",
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    kv_bytes_per_token: int | None = None,
    step_ms: float | Iterable[float] = 25,
    request_rate: float | None = None,
    max_batch_tokens: int = 8192,
    max_num_seqs: int | None = None,
    policy: str | Iterable[str] = POLICIES,
    prompt_length: int | None = None,
    output_length: int | None = None,
    requests: int | None = None,
    time_column: str | None = None,
    prompt_column: str | None = None,
    output_column: str | None = None,
    n_column: str | None = None,
    hash_ids_column: str | None = None,
    time_unit: str | None = None,
    hash_block_size: int = 512,
    report: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Replay traffic through the engine's scheduler, and count the cache that it takes.

    `trace` is a CSV, JSON Lines or Parquet file, or a list of dicts with the same columns. Without
    one, `prompt_length`, `output_length` and `requests` describe the traffic. `model` is a hub id,
    a folder, a config.json or a GGUF file. Lists for `n`, `block_size`, `kv_memory`, `num_blocks`,
    `workers` and `step_ms` give a run for each combination. `kv_memory` and `num_blocks` are of one
    worker. The others are the flags of `kvfork plan`.

    Returns the dict that `kvfork plan --json` prints; `str` of it is the command's table.
    """
    flag("progress", progress)
    policies = _each("policy", policy, lambda name, value: _choice(name, value, POLICIES))
    target = None if report is None else _report_path(report, trace, model)
    cache = _cache(model, kv_dtype, tensor_parallel_size, kv_bytes_per_token, quantization)
    batch = integer("max_batch_tokens", max_batch_tokens, 1)
    seats = optional("max_num_seqs", max_num_seqs, 1)
    rate = None if request_rate is None else number("request_rate", request_rate, 1e-9)
    counts = _each("workers", workers, lambda name, value: integer(name, value, 1, MAX_WORKERS))
    sweep = [
        ReplaySettings(samples, size, blocks, step, batch, seats, count)
        for samples, size in product(
            _each("n", n, lambda name, value: integer(name, value, 1, MAX_SAMPLES)),
            _each("block_size", block_size, lambda name, v: integer(name, v, 1, MAX_LENGTH)),
        )
        for blocks in _pools(kv_memory, num_blocks, cache.of_blocks(size))
        for count in counts
        for step in _each("step_ms", step_ms, lambda name, v: number(name, v, 0.001, 3.6e6))
    ]
    if len(sweep) > MAX_RUNS:
        raise ValueError(f"the lists give {len(sweep):,} runs, and the limit is {MAX_RUNS:,}")
    columns = {
        "time": time_column,
        "prompt": prompt_column,
        "output": output_column,
        "n": n_column,
        "hash_ids": hash_ids_column,
    }
    schema = TraceSchema(
        {role: name for role, name in columns.items() if name is not None},
        None if time_unit is None else _choice("time_unit", time_unit, TIME_UNITS),
        integer("hash_block_size", hash_block_size, 1),
    )
    traffic = _traffic(trace, schema, prompt_length, output_length, requests)
    if rate is not None:
        traffic = at_rate(traffic, rate)

    done = Plan(traffic, cache, run_all(traffic, cache, sweep, policies, progress=progress))
    if target is not None:
        from kvfork.planner.report import write_report  # Matplotlib is slow to import.

        named = [Path(source).name for source in (trace, model) if _is_path(source)]
        write_report(
            target, done, make_curves(done, progress=progress), ", ".join(named) or "Traffic"
        )
    result = PlanResult(as_dict(done))
    result.text = as_text(done)
    return result


def _traffic(
    trace: Trace | None,
    schema: TraceSchema,
    prompt_length: int | None,
    output_length: int | None,
    requests: int | None,
) -> Traffic:
    if trace is not None:
        if (prompt_length, output_length, requests) != (None, None, None):
            raise ValueError("give a trace, or prompt_length, output_length and requests: not both")
        return read_trace(trace, schema)
    if prompt_length is None or output_length is None:
        raise ValueError("give a trace, or --prompt-length and --output-length")
    return describe(prompt_length, output_length, 1 if requests is None else requests)


def _cache(
    model: object, dtype: object, devices: object, per_token: object, quantization: str | None
) -> CacheSize:
    dtype = _choice("kv_dtype", dtype, PRECISIONS)
    devices = integer("tensor_parallel_size", devices, 1)
    if quantization is not None:
        quantization = _choice("quantization", quantization, tuple(QUANTIZATIONS))
        if per_token is not None:
            raise ValueError(
                "quantization sizes a model's weights, so leave kv_bytes_per_token out"
            )
    if per_token is not None:
        note = "The bytes per token are as given, whatever the model, dtype and number of devices."
        return CacheSize(integer("kv_bytes_per_token", per_token, 1, 2**40), notes=(note,))
    if model is None:
        raise ValueError("give --model or --kv-bytes-per-token, to size the cache")
    if not _is_path(model):
        raise TypeError(f"model must be a hub id, a folder or a config.json, not {model!r}")
    return cache_size(model, dtype, devices, quantization)


def _pools(kv_memory: object, num_blocks: object, cache: CacheBytes) -> Iterable[int | None]:
    if kv_memory is None:
        if num_blocks is None:
            return [None]
        return _each("num_blocks", num_blocks, lambda name, value: integer(name, value, 1, 2**62))
    if num_blocks is not None:
        raise ValueError("give kv_memory or num_blocks, not both")
    sizes = _each("kv_memory", kv_memory, parse_bytes)
    if min(sizes) < cache.pool(1):
        least = "one block, with the states of one sequence," if cache.state else "one block"
        raise ValueError(
            f"kv_memory is {min(sizes):,} bytes, and {least} takes {cache.pool(1):,}; "
            'write sizes with a unit, such as "40GiB"'
        )
    return [cache.blocks_within(size) for size in sizes]


def _report_path(report: str | os.PathLike[str], *inputs: object) -> Path:
    """Checked first, so that no long replay ends with nowhere to go."""
    path = Path(report).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write the report to {report}: it is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"cannot write the report to {report}: {path.parent} is no writable folder")
    if any(_is_path(source) and Path(source).expanduser().resolve() == path for source in inputs):
        raise ValueError(f"the report would overwrite {report}, which the plan reads")
    return path


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def _each(name: str, given: object, check: Callable[[str, Any], _T]) -> list[_T]:
    """One value or several, each checked, without repeats."""
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    checked = list(dict.fromkeys(check(name, value) for value in values))
    if not checked:
        raise ValueError(f"{name} is an empty list")
    return checked


def _choice(name: str, value: object, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()
