"""A job's rows at a larger n, from its old lines and the samples that they lack."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import fields, replace
from itertools import chain, repeat, tee

from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.journal import Tally
from kvfork.frontends.batch.lines import Json
from kvfork.frontends.batch.rows import PromptRow
from kvfork.grading.voting import Answering
from kvfork.outputs import Output, Vote
from kvfork.sampling.ballot import Ballot

Draw = Callable[[BatchJob, Iterator[PromptRow]], Generator[RowOutcome, None, None]]

# To know a model by its samples. Few tokens, since rounding may turn a long sample aside.
_TOKENS_COMPARED, _LOGPROB_TOLERANCE = 8, 0.01


def obstacle(job: BatchJob) -> str | None:
    """Why it cannot grow."""
    if job.openai:
        return "a job with --output-format openai cannot grow"
    if job.params.best_of is not None:
        return "a job with --best-of cannot grow, since the samples that it left out are gone"
    if job.confidence is not None and job.numbering != "spaced":
        return "an earlier release's job with --confidence cannot grow"
    return None


def grow(
    draw: Draw,
    job: BatchJob,
    old_job: BatchJob,
    old: Tally,
    rows: Iterator[PromptRow],
    lines: Iterable[Json],
) -> Generator[RowOutcome, None, None]:
    """`lines` are the old ones of `rows`, and end sooner if that job was unfinished."""
    ahead, behind = tee(chain(lines, repeat(Json())))
    wanted = (
        replace(row, kept=_kept(job, old_job, row, line))
        for row, line in zip(rows, ahead, strict=False)
    )
    answering = job.answering()
    with closing(draw(job, wanted)) as outcomes:
        for outcome, line in zip(outcomes, behind, strict=False):
            old.check_model(outcome.digests)
            row, outputs = outcome.row, line.get("outputs", [])
            if outputs and outcome.error and not outcome.started:
                raise old.refusal(f"row {row.index} would lose its samples: {outcome.error}")
            if outcome.error:
                outcome = replace(outcome, earlier=outputs or line.get("earlier_outputs", ()))
            elif row.kept:
                outcome = replace(outcome, earlier=outputs)
                outcome = replace(outcome, vote=_vote(answering, outcome) if answering else None)
            yield outcome


def check_samples(
    draw: Draw, old_job: BatchJob, old: Tally, rows: Iterable[PromptRow], lines: Iterable[Json]
) -> None:
    """Of lines that have no digests: the model must draw the first row's samples again."""
    for row, line in zip(rows, lines, strict=False):
        if "outputs" in line:
            [outcome] = draw(old_job, iter([row]))
            drawn = outcome.result.outputs if outcome.result else []
            if not (drawn and all(map(_alike, drawn, line["outputs"]))):
                raise old.refusal(
                    f"the model now draws row {row.index} otherwise, and the file has no digests "
                    "to show that it is the same model"
                )
            return


def _alike(new: Output, old: Json) -> bool:
    some = slice(_TOKENS_COMPARED)
    return new.token_ids[some] == old["token_ids"][some] and all(
        math.isclose(one, other, abs_tol=_LOGPROB_TOLERANCE)
        for one, other in zip(new.token_logprobs[some], old["token_logprobs"], strict=False)
    )


def _kept(job: BatchJob, old_job: BatchJob, row: PromptRow, line: Json) -> int:
    """How many of the job's n samples the row need not draw."""
    if "outputs" not in line:  # Its error may depend on n, so it runs again.
        return 0
    body, has, had = row.request.get("body", {}), len(line["outputs"]), old_job.params.n
    if body.get("n") is not None or (job.confidence is not None and has < had):
        return job.params.n  # Its own n, or a vote that ended early.
    if has != had:
        raise ValueError(f"row {row.index} of the output has {has} samples, not {had}")
    # Where the samples decide which of them are returned, all are drawn again.
    return 0 if job.confidence is not None or body.get("best_of") is not None else has


def _vote(answering: Answering, outcome: RowOutcome) -> Vote:
    """Over the earlier samples and the new, as a `VoteJob` would have counted them all."""
    names = {field.name for field in fields(Output)}
    outputs = [Output(**{name: one[name] for name in names & {*one}}) for one in outcome.earlier]
    outputs += outcome.result.outputs if outcome.result else []
    ballot = Ballot.of(answering, len(outputs), 1)
    for answer, weight in map(answering.reader(), outputs):
        ballot.add(answer, weight)
    return ballot.vote(answering, outputs, outcome.result)  # type: ignore[arg-type]  # Not written.
