"""Draw n samples for each row of a file. Run it again to resume."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import kvfork
from kvfork.arguments.checks import integer
from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.journal import (
    Journal,
    Tally,
    finished_parquet,
    is_parquet,
    open_journal,
)
from kvfork.frontends.batch.lines import openai_form, own_form
from kvfork.frontends.batch.rows import PROMPT_FIELDS, PromptRow, check_input, read_rows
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
    add("--prompt-field", metavar="NAME", help=f"default: {', or else '.join(PROMPT_FIELDS)}")
    add("--raw", action="store_true", help="do not apply the chat template to text")
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="default: a new local cluster")
    add("--workers", type=int, metavar="K", help="engines on Ray (default: one a GPU or machine)")
    options.add_sampling_options(parser, max_tokens=512)
    options.add_vote_options(parser)
    options.add_engine_options(parser, merge=True)
    parser.set_defaults(seed=0)


def run(args: argparse.Namespace) -> int:
    options.check_vote(args)
    params = SamplingParams(**options.given(args))
    if args.ray is not None:
        options.need_extra("ray", "ray")
    if args.workers is not None:
        integer("--workers", args.workers, 1)
        if args.ray is None:
            raise ValueError("--workers needs --ray")
    if "threads" in args:
        integer("threads", args.threads, 1)
    openai = args.output_format == "openai"
    if openai and (is_parquet(args.output) or args.vote is not None):
        raise ValueError("--output-format openai is JSON Lines, and has no place for a --vote")
    if is_parquet(args.output):
        options.need_extra("parquet", "pyarrow")
    source = check_input(args.input, args.prompt_field)
    if source.ambiguity and not (args.output.is_file() and args.output.stat().st_size):
        raise ValueError(source.ambiguity)  # A job that has begun may still end.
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
    )

    identity, totals = {"input_digest": source.digest, **job.settings()}, Counter[str]()
    start, tally = time.perf_counter(), finished_parquet(args.output, identity, source.rows)
    before = source.rows
    if tally:
        _check_model(tally, args, job)
    else:
        with open_journal(args.output, identity) as tally:
            if (before := tally.rows) < source.rows:
                totals = _fill(tally, args, replace(job, date=tally.date), source.rows)
            else:
                _check_model(tally, args, job)
    print(_summary(tally, before, totals, time.perf_counter() - start), file=sys.stderr)
    return SOME_ROWS_FAILED if tally.failed else 0


def _check_model(tally: Tally, args: argparse.Namespace, job: BatchJob) -> None:
    """Of a job with no row left, whose rows would pass for those of the model that is there."""
    if tally.digests:
        [outcome] = _outcomes(args, job, iter([PromptRow(0, None, error="it is not run")]))
        tally.check_model(outcome.digests)


def _fill(journal: Journal, args: argparse.Namespace, job: BatchJob, total: int) -> Counter[str]:
    from tqdm import tqdm

    rows = islice(read_rows(args.input, args.prompt_field), journal.rows, total)
    form, totals = openai_form if job.openai else own_form, Counter[str]()
    with (
        tqdm(total=total, initial=journal.rows, unit="row", disable=None) as bar,
        closing(_outcomes(args, job, rows)) as outcomes,
    ):
        for outcome in outcomes:
            assert outcome.row.index == journal.rows
            journal.append(form(outcome), outcome.digests, dated=outcome.dated)
            bar.update()
            _count(totals, outcome)
            if outcome.error and journal.failed == 1:
                bar.write(printable(f"row {outcome.row.index}: {outcome.error}"), sys.stderr)
    if journal.rows < total:
        raise ValueError(f"{args.input} changed while it was being read")
    return totals


def _make_portable(args: argparse.Namespace) -> None:
    """Give the arguments values that mean the same in another directory, and in a worker."""
    given = vars(args)
    given.setdefault("model", DEFAULT_MODEL)
    for name in ("model", "tokenizer"):
        if given.get(name) and (path := Path(given[name]).expanduser()).exists():
            # A file keeps its name, which finds its other parts, even if it is a link.
            whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
            given[name] = str(whole)
    if "chat_template" in given:
        given["chat_template"] = read_template(given["chat_template"])


def _outcomes(
    args: argparse.Namespace, job: BatchJob, rows: Iterator[PromptRow]
) -> Generator[RowOutcome, None, None]:
    if args.ray is not None:
        from kvfork.frontends.batch.cluster import run_on_ray

        yield from run_on_ray(job, rows, args.ray, args.workers)
    else:
        from kvfork.frontends.batch.local import run_rows

        with options.open_llm(args, kvfork.LLM) as llm:
            yield from run_rows(llm, job, rows)


def _count(totals: Counter[str], outcome: RowOutcome) -> None:
    totals["cut_off"] += outcome.vote.cut_off if outcome.vote else 0
    totals.update(drafted=outcome.tokens_drafted, accepted=outcome.tokens_accepted)
    if result := outcome.result:
        totals["tokens"] += sum(len(output.token_ids) for output in result.outputs)
        totals["physical"] += result.memory["total_physical_blocks"]
        totals["logical"] += result.memory["total_logical_blocks"]


def _summary(journal: Tally, before: int, totals: Counter[str], seconds: float) -> str:
    notes = [f"{journal.rows:,} done"]
    notes += [f"{before:,} of them before this run"] if before else []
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
