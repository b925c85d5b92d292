"""Rows through an `LLM`."""

import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from kvfork.client import blocking, inputs
from kvfork.client.client import Client
from kvfork.client.jobs import Jobs, SampleJob, VoteJob
from kvfork.client.response_format import grammar_of
from kvfork.engine.call import Call
from kvfork.engine.job import Job
from kvfork.frontends.batch.digests import digests_of
from kvfork.frontends.batch.job import BatchJob, RowOutcome
from kvfork.frontends.batch.requests import reply_for
from kvfork.frontends.batch.rows import PromptRow
from kvfork.frontends.batch.system import with_system
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.replies import Reply
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.openai.spelling import Spelling
from kvfork.llm import LLM
from kvfork.outputs import Result
from kvfork.params import MAX_SAMPLES, SamplingParams
from kvfork.sampling.seeds import Numbering
from kvfork.structured.matcher import GrammarError
from kvfork.text.reader import ChatPrompt, chat_prompt
from kvfork.text.tokenizer import Tokenizer, is_conversation
from kvfork.text.tools import tool_use

# For each worker. Rows in memory: those that run, and finished ones that wait for an earlier one.
MAX_ROWS = 1024
MAX_WAITING = 128  # Enough to fill the room that two steps free.


class _Rows:
    """Makes the calls of a job's rows."""

    def __init__(self, client: Client, batch: BatchJob) -> None:
        limits, self.digests = client.limits, digests_of(client)
        dated = limits.tokenizer.dated(batch.date)
        self.dated = dated is not None
        self.batch, self._answering = batch, batch.answering()
        self._limits = replace(limits, tokenizer=dated or limits.tokenizer)
        self._params = {0: batch.params}  # By the samples that a row keeps.
        self._resolved = {id(batch.params): self._limits.resolve(batch.params)}

    def check(self) -> None:
        """Settings that no row could meet fail here."""
        batch, tokenizer = self.batch, self._limits.tokenizer
        params = replace(batch.params, max_tokens=None) if batch.own_limits else batch.params
        row = PromptRow(0, {}, [0])
        self._jobs(row).sample(row.prompt, params)
        if batch.system is not None:
            if not (tokenizer.hf and tokenizer.hf.chat_template):
                raise ValueError("--system needs a chat template, and the model has none")
            _prompt(tokenizer, batch, replace(row, prompt=with_system("Hello", batch.system)))

    def job(self, row: PromptRow) -> SampleJob:
        request, params = row.request, self._params_of(row)
        if grammar := grammar_of(request.get("response_format"), request.get("structured_outputs")):
            params = replace(params, structured_outputs=grammar)
        return self._jobs(row).sample(_prompt(self._limits.tokenizer, self.batch, row), params)

    def reply(self, row: PromptRow) -> Reply:
        body = row.request["body"]
        settings = ServerSettings(max_n=MAX_SAMPLES, shared_cache=True)
        intake = Intake(
            self._limits,
            self._spelling,
            settings,
            self.batch.engine["model"],
            self._jobs(row),
        )
        reply = reply_for(intake, self._params_of(row), row.request.get("url"), body)
        [first, *others] = reply.call.parts
        plain = first.samples and not (others or first.scores) and first.echo is None
        if not (plain or self.batch.openai):
            raise ValueError(
                "several prompts, echo, prompt_logprobs and max_tokens=0 "
                "need --output-format openai"
            )
        return reply

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._limits.tokenizer)

    def _params_of(self, row: PromptRow) -> SamplingParams:
        if row.kept not in self._params:
            params = replace(self.batch.params, n=self.batch.params.n - row.kept)
            self._resolved[id(params)] = self._limits.resolve(params)
            self._params[row.kept] = params
        return self._params[row.kept]

    def _jobs(self, row: PromptRow) -> Jobs:
        batch, answering = self.batch, self._answering
        # The vote of a row that grows is tallied where its earlier samples are.
        vote = (answering, batch.confidence or 1) if answering and not row.kept else None
        numbering = Numbering(batch.first_number(row))
        return Jobs(self._limits, numbering, vote=vote, known=self._resolved.copy())


class _RowCall(Call):
    """It has no job if the row cannot run."""

    def __init__(self, rows: _Rows, row: PromptRow) -> None:
        self._outcome = RowOutcome(row, error=row.error, dated=rows.dated, digests=rows.digests)
        self._reply: Reply | None = None
        jobs: Sequence[Job] = ()
        try:
            if row.error or row.kept == rows.batch.params.n:
                pass
            elif "body" in row.request:
                reply = rows.reply(row)
                jobs, self._reply = reply.call.jobs, reply if rows.batch.openai else None
            elif rows.batch.openai:
                raise ValueError('--output-format openai is for rows with a request in "body"')
            else:
                jobs = [rows.job(row)]
        except (ValueError, TypeError, ApiError) as error:
            code = error.code if isinstance(error, ApiError) else None
            self._outcome = replace(self._outcome, error=str(error), code=code)
        super().__init__(jobs)

    def outcome(self) -> RowOutcome:
        outcome = replace(
            self._outcome,
            started=bool(self.jobs),
            tokens_drafted=sum(job.tokens_drafted for job in self.jobs),
            tokens_accepted=sum(job.tokens_accepted for job in self.jobs),
        )
        try:
            self.over()
        except (FloatingPointError, GrammarError) as error:  # Any other ends the job.
            return replace(outcome, error=str(error))
        if self._reply:
            outcome = replace(outcome, reply=json.loads("".join(self._reply.whole())))
        for job in self.jobs:
            if isinstance(job, SampleJob):
                vote = job.vote() if isinstance(job, VoteJob) else None
                return replace(outcome, result=_result(job, outcome.row.kept), vote=vote)
        return outcome


def _result(job: SampleJob, first: int) -> Result:
    """With indices from `first`."""
    result = job.result()
    if not first:
        return result
    outputs = [replace(output, index=first + output.index) for output in result.outputs]
    if chat := job.chat:  # The id of a tool call depends on the index.
        outputs = [replace(output, message=chat.message(output)) for output in outputs]
    return replace(result, outputs=outputs)


def run_rows(
    llm: LLM, batch: BatchJob, rows: Iterable[PromptRow]
) -> Generator[RowOutcome, None, None]:
    """Yield outcomes in the rows' order. New rows join as room comes free, so steps stay full."""
    maker = _Rows(llm.client, batch)
    maker.check()
    calls = (_RowCall(maker, row) for row in rows)
    most = (limit * len(llm.client.workers) for limit in (MAX_ROWS, MAX_WAITING))
    with closing(blocking.in_order(llm.client, calls, *most)) as ended:
        yield from map(_RowCall.outcome, ended)


def _prompt(tokenizer: Tokenizer, batch: BatchJob, row: PromptRow) -> list[int] | ChatPrompt:
    prompt, request, hf = row.prompt, row.request, tokenizer.hf
    if isinstance(prompt, str) and not batch.raw and hf and hf.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    tools = request.get("tools")
    use = tool_use(tools, request.get("tool_choice"), request.get("parallel_tool_calls", True))
    if is_conversation(prompt):
        return chat_prompt(tokenizer, prompt, inputs.chat_options(tools, None), use)
    if tools:
        raise ValueError("tools need messages, or text that is put in the chat template")
    return tokenizer.encode(prompt, start=True)
