"""Draw n samples for each row of a file. Run it again to resume, or with a larger n to grow."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import kvfork
from kvfork.arguments.checks import integer, need_extra
from kvfork.files.paths import absolute
from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.journal import Tally
from kvfork.frontends.batch.output import is_parquet
from kvfork.frontends.batch.rows import PROMPT_FIELDS, PromptRow
from kvfork.frontends.batch.run import Run
from kvfork.frontends.batch.template import PromptTemplate
from kvfork.frontends.cli import options
from kvfork.frontends.cli.terminal import printable
from kvfork.params import DEFAULT_MODEL, SamplingParams
from kvfork.text.template import read_template

SOME_ROWS_FAILED = 3  # The exit status.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="JSON Lines, a JSON array, CSV or Parquet")
    add("output", type=Path, metavar="OUT", help="JSON Lines, or Parquet if it is named so")
    add(
        "--output-format",
        choices=("kvfork", "openai"),
        default="kvfork",
        help="openai answers an OpenAI batch file as that service does",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either("--prompt-field", metavar="NAME", help=f"default: {', or else '.join(PROMPT_FIELDS)}")
    either("--prompt-template", metavar="TEXT", help="such as 'Solve {question}', or its file")
    add("--system", metavar="TEXT", help="a system message for each row that has none")
    add("--raw", action="store_true", help="do not apply the chat template to text")
    options.add_worker_options(parser)
    options.add_sampling_options(parser, max_tokens=512)
    options.add_vote_options(parser)
    options.add_engine_options(parser, merge=True)
    parser.set_defaults(seed=0)


def run(args: argparse.Namespace) -> int:
    options.check_vote(args)
    params = SamplingParams(**options.given(args))
    workers = options.worker_arguments(args)
    if "threads" in args:
        integer("threads", args.threads, 1)
    openai = args.output_format == "openai"
    if openai and (is_parquet(args.output) or options.votes(args)):
        raise ValueError("--output-format openai is JSON Lines, and has no place for a --vote")
    if is_parquet(args.output):
        need_extra("parquet", "pyarrow")
    if args.system is not None and args.raw:
        raise ValueError("--system needs a chat template, so it does not go with --raw")
    template = None if args.prompt_template is None else PromptTemplate.of(args.prompt_template)
    _make_portable(args)
    job = BatchJob(
        options.engine_arguments(args),
        params,
        args.prompt_field,
        args.raw,
        args.vote,
        args.confidence,
        openai,
        args.cut_off,
        compare=args.compare,
        weight=args.weight,
        system=args.system,
        template=template,
    )
    work = Run(job, args.input, args.output, partial(_outcomes, args, workers), printable)
    start, tally = time.perf_counter(), work.finish()
    print(_summary(tally, work.totals, time.perf_counter() - start), file=sys.stderr)
    return SOME_ROWS_FAILED if tally.failed else 0


def _make_portable(args: argparse.Namespace) -> None:
    """Give the arguments values that mean the same in another directory."""
    given = vars(args)
    given.setdefault("model", DEFAULT_MODEL)
    for name in ("model", "tokenizer"):
        if given.get(name):
            given[name] = absolute(given[name])
    if "chat_template" in given:
        given["chat_template"] = read_template(given["chat_template"])


def _outcomes(
    args: argparse.Namespace, workers: dict[str, Any], job: BatchJob, rows: Iterator[PromptRow]
) -> Generator[RowOutcome, None, None]:
    from kvfork.frontends.batch.drawing import run_rows

    with options.open_llm(args, kvfork.LLM, **workers) as llm:
        yield from run_rows(llm, job, rows)


def _summary(journal: Tally, totals: Counter[str], seconds: float) -> str:
    notes = [f"{journal.rows:,} done"]
    notes += [f"{totals['before']:,} of them before this run"] if totals["before"] else []
    notes += [f"grown from n = {totals['grown_from']:,}"] if totals["grown_from"] else []
    notes += [f'{journal.failed:,} with an "error"'] if journal.failed else []
    lines = [f"rows     {', '.join(notes)}"]
    if totals["cut_off"]:
        lines.append(f"votes    {totals['cut_off']:,} samples {options.CUT_OFF}")
    if tokens := totals["tokens"]:
        physical, logical = totals["physical"], totals["logical"]
        lines += [
            f"speed    {tokens / seconds:,.1f} tokens a second ({tokens:,} in {seconds:,.1f} s)",
            f"blocks   {physical:,} used, against {logical:,} with no sharing "
            f"({100 * (1 - physical / logical):.1f}% saved)",
            *options.drafts_lines(totals["drafted"], totals["accepted"]),
        ]
    return "\n".join(lines)
