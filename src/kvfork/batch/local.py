"""Rows through one engine."""

from collections import deque
from collections.abc import Generator, Iterable

from kvfork.batch.job import BatchJob, RowOutcome
from kvfork.batch.rows import PromptRow
from kvfork.driver import Driver
from kvfork.engine.request import Request
from kvfork.llm import LLM
from kvfork.text.codec import is_conversation

# Rows in memory: those that run, and finished ones that wait for an earlier one.
MAX_ROWS = 1024
MAX_WAITING = 64  # Enough to fill the room that one step frees.


def run_rows(
    llm: LLM, job: BatchJob, rows: Iterable[PromptRow]
) -> Generator[RowOutcome, None, None]:
    """Yield outcomes in the rows' order. New rows join as room comes free, so steps stay full."""
    driver = Driver(llm)
    engine, unread = driver.engine, iter(rows)
    driver.request([0], job.params)  # Settings that no row could meet fail here, and only once.
    window: deque[tuple[PromptRow, Request | str]] = deque()
    while True:
        while len(window) < MAX_ROWS and engine.scheduler.waiting < MAX_WAITING:
            if (row := next(unread, None)) is None:
                break
            try:
                prompt = _encode(driver, job, row)
                # Samples are numbered on from row to row, so they depend on no other row.
                first = row.index * (job.params.best_of or job.params.n)
                request = driver.request(prompt, job.params, first)
            except (ValueError, TypeError) as error:
                window.append((row, str(error)))
                continue
            window.append((row, request))
            with engine.turn():
                request.start()
        if not window:
            return
        engine.step()
        while window and (outcome := _outcome(*window[0])):
            window.popleft()
            yield outcome


def _encode(driver: Driver, job: BatchJob, row: PromptRow) -> list[int]:
    if row.error:
        raise ValueError(row.error)
    prompt, tokenizer = row.prompt, driver.codec.tokenizer
    if isinstance(prompt, str) and not job.raw and tokenizer and tokenizer.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    return driver.encode_chat(prompt, {}) if is_conversation(prompt) else driver.encode(prompt)


def _outcome(row: PromptRow, request: Request | str) -> RowOutcome | None:
    if isinstance(request, str):
        return RowOutcome(row, error=request)
    if request.error:
        return RowOutcome(row, error=str(request.error))
    return RowOutcome(row, request.result()) if request.done else None
