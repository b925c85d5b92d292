"""Rows through one engine."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

from kvfork.batch.job import BatchJob, RowOutcome
from kvfork.batch.rows import PromptRow
from kvfork.client import blocking, inputs
from kvfork.client.response_format import shape_of
from kvfork.engine.call import Call
from kvfork.engine.jobs.sample import SampleJob
from kvfork.engine.jobs.vote import VoteJob
from kvfork.engine.limits import Limits
from kvfork.llm import LLM
from kvfork.outputs import answer_of
from kvfork.params import samples_drawn
from kvfork.sampling.seeds import Numbering
from kvfork.text.codec import Codec, is_conversation
from kvfork.text.reader import ChatPrompt, chat_prompt
from kvfork.text.tools import tool_use

# Rows in memory: those that run, and finished ones that wait for an earlier one.
MAX_ROWS = 1024
MAX_WAITING = 128  # Enough to fill the room that two steps free.


class _RowCall(Call):
    """It has no job if the row cannot run."""

    def __init__(self, limits: Limits, batch: BatchJob, row: PromptRow) -> None:
        self.row, self._refusal = row, row.error
        self._jobs: list[SampleJob] = []
        # Samples are numbered on from row to row, so they depend on no other row.
        numbering = Numbering(row.index * samples_drawn(batch.params))
        try:
            if not row.error:
                self._jobs = [_job(limits, batch, row, numbering)]
        except (ValueError, TypeError) as error:
            self._refusal = str(error)
        super().__init__(self._jobs)

    def outcome(self) -> RowOutcome:
        try:
            self.over()
        except FloatingPointError as error:  # Any other is no fault of the row's, and ends the job.
            return RowOutcome(self.row, error=str(error))
        for job in self._jobs:
            vote = job.vote() if isinstance(job, VoteJob) else None
            return RowOutcome(self.row, job.result(), vote=vote)
        return RowOutcome(self.row, error=self._refusal)


def run_rows(
    llm: LLM, batch: BatchJob, rows: Iterable[PromptRow]
) -> Generator[RowOutcome, None, None]:
    """Yield outcomes in the rows' order. New rows join as room comes free, so steps stay full."""
    limits = llm.client.limits
    # Settings that no row could meet fail here.
    _job(limits, batch, PromptRow(0, {}, [0]), Numbering())
    calls = (_RowCall(limits, batch, row) for row in rows)
    with closing(blocking.in_order(llm.client, calls, MAX_ROWS, MAX_WAITING)) as ended:
        yield from map(_RowCall.outcome, ended)


def _job(limits: Limits, batch: BatchJob, row: PromptRow, numbering: Numbering) -> SampleJob:
    request, params = row.request, batch.params
    if shape := shape_of(request.get("response_format"), request.get("structured_outputs")):
        params = replace(params, structured_outputs=shape)
    prompt = _prompt(limits.codec, batch, row)
    if batch.vote is None:
        return SampleJob(limits, prompt, params, numbering)
    return VoteJob(limits, prompt, params, numbering, answer_of(batch.vote), batch.confidence or 1)


def _prompt(codec: Codec, batch: BatchJob, row: PromptRow) -> list[int] | ChatPrompt:
    prompt, request, tokenizer = row.prompt, row.request, codec.tokenizer
    if isinstance(prompt, str) and not batch.raw and tokenizer and tokenizer.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    tools = request.get("tools")
    use = tool_use(tools, request.get("tool_choice"), request.get("parallel_tool_calls", True))
    if is_conversation(prompt):
        return chat_prompt(codec, prompt, inputs.chat_options(tools, None), use)
    if tools:
        raise ValueError("tools need messages, or text that is put in the chat template")
    return codec.encode(prompt, start=True)
