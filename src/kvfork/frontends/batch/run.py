"""One run of a job: it begins, resumes or grows, by what its output holds."""

import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from kvfork.frontends.batch import growth, output
from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.journal import Journal, Tally
from kvfork.frontends.batch.lines import openai_form, own_form
from kvfork.frontends.batch.rows import PromptRow, check_input, read_rows


class Run:
    def __init__(
        self,
        job: BatchJob,
        source: Path,
        target: Path,
        draw: growth.Draw,
        printable: Callable[[str], str],
    ) -> None:
        self.totals = Counter[str]()  # For the summary.
        self._job, self._source, self._target = job, source, target
        self._draw, self._printable = draw, printable
        self._input = check_input(source, self._rows())
        if self._input.ambiguity and not (target.is_file() and target.stat().st_size):
            raise ValueError(self._input.ambiguity)  # A job that has begun may still end.

    def finish(self) -> Tally:
        stored = output.stored_settings(output.lines_path(self._target))
        job = replace(self._job.as_begun(stored), own_limits=self._input.own_limits)
        if not 0 < (had := _n_of(stored)) < (n := job.params.n):
            return self._resume(job)
        if cause := growth.obstacle(job):
            raise Tally(self._target, {}).refusal(f"n was {had}, not {n}, and {cause}")
        job, growing = job.with_n(had), output.growing_path(self._target)
        if (begun := _n_of(output.stored_settings(growing))) > n:
            raise ValueError(
                f"{self._target} is growing to n = {begun}, which is more than {n}. "
                f"Give --n {begun}, or delete {growing}"
            )
        if had < begun < n:  # So that its samples are kept too.
            self._grow(job, begun)
            job = job.grown_to(begun)
        self.totals["grown_from"] = had
        return self._grow(job, n)

    def _resume(self, job: BatchJob) -> Tally:
        identity = self._identity(job)
        if tally := output.finished_parquet(self._target, identity, self._input.rows):
            self._check_model(tally, job)
            return tally
        with output.open_journal(self._target, identity) as journal:
            job = replace(job, date=journal.date)
            self._fill(journal, job, self._draw(job, self._rows(journal.rows)))
        return journal

    def _grow(self, old_job: BatchJob, n: int) -> Tally:
        path = output.lines_path(self._target)
        identities = self._identity(old_job), self._identity(old_job.grown_to(n))
        with output.open_growth(self._target, *identities, self._input.rows) as (old, journal):
            old_job = replace(old_job, date=old.date)
            if not (old.digests or journal.rows):
                with closing(output.read_lines(path)) as lines:
                    whole = islice(lines, old.rows)
                    growth.check_samples(self._draw, old_job, old, self._rows(), whole)
            job, rows = old_job.grown_to(n), self._rows(journal.rows)
            with closing(output.read_lines(path)) as lines:
                left = islice(lines, journal.rows, old.rows)
                self._fill(journal, job, growth.grow(self._draw, job, old_job, old, rows, left))
        return journal

    def _fill(
        self, journal: Journal, job: BatchJob, outcomes: Generator[RowOutcome, None, None]
    ) -> None:
        from tqdm import tqdm

        if journal.rows >= (total := self._input.rows):
            self._check_model(journal, job)
            return
        self.totals["before"], form = journal.rows, openai_form if job.openai else own_form
        bar = tqdm(total=total, initial=journal.rows, unit="row", disable=None)
        with bar, closing(outcomes):
            for outcome in outcomes:
                assert outcome.row.index == journal.rows
                journal.append(form(outcome), outcome.digests, dated=outcome.dated)
                bar.update()
                self._count(outcome)
                if outcome.error and journal.failed == 1:
                    first = f"row {outcome.row.index}: {outcome.error}"
                    bar.write(self._printable(first), sys.stderr)
        if journal.rows < total:
            raise ValueError(f"{self._source} changed while it was being read")

    def _check_model(self, tally: Tally, job: BatchJob) -> None:
        """Of a job with no row left, whose rows would pass for those of the model that is there."""
        self.totals["before"] = tally.rows
        if tally.digests:
            [outcome] = self._draw(job, iter([PromptRow(0, None, error="it is not run")]))
            tally.check_model(outcome.digests)

    def _rows(self, first: int | None = None) -> Iterator[PromptRow]:
        """From `first` on, only those that were counted."""
        job = self._job
        rows = read_rows(self._source, job.prompt_field, job.template, job.system)
        return rows if first is None else islice(rows, first, self._input.rows)

    def _identity(self, job: BatchJob) -> dict[str, Any]:
        return {"input_digest": self._input.digest, **job.settings()}

    def _count(self, outcome: RowOutcome) -> None:
        totals = self.totals
        totals["cut_off"] += outcome.vote.cut_off if outcome.vote else 0
        totals.update(drafted=outcome.tokens_drafted, accepted=outcome.tokens_accepted)
        if result := outcome.result:
            totals["tokens"] += sum(len(one.token_ids) for one in result.outputs)
            totals["physical"] += result.memory["total_physical_blocks"]
            totals["logical"] += result.memory["total_logical_blocks"]


def _n_of(settings: Mapping[str, Any] | None) -> int:
    """0 if there is none."""
    n = settings.get("n", 1) if settings else 0
    return n if isinstance(n, int) else 0
