"""Submit, cancel and step. Everything here runs on the engine's thread."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from kvfork.backends.runner import Runner, SamplerOutput
from kvfork.engine.adapters import Adapters
from kvfork.engine.call import Call, tell_listeners
from kvfork.engine.callbacks import Callbacks
from kvfork.engine.drafts.drafter import NO_DRAFTS, Drafter
from kvfork.engine.events import Event, checked
from kvfork.engine.job import (
    Accept,
    Action,
    Borrow,
    Defer,
    Emit,
    Fail,
    Follow,
    Fork,
    Job,
    Keep,
    Merged,
    Pause,
    RecordUsage,
    Release,
    Return,
    Run,
    SampleFrom,
)
from kvfork.engine.live import LiveSequences
from kvfork.engine.sequence import TokenSequence
from kvfork.engine.slots import Slots
from kvfork.engine.step import InFlight
from kvfork.scheduler.scheduler import Scheduler
from kvfork.text.tokens import Tokens

CLOSED = "this LLM is closed"
PAUSED_WORK = (
    'samples are paused half way, so waiting for them would never end: give running="keep", '
    '"recompute" or "abort", or resume first'
)
_PROCESSED_ROWS = 64  # Sampled at a time.
_WANTS_STEPS = attrgetter("wants_steps")


class MissingWeightsError(ValueError):
    """They were released, or an update was cut short."""


class Engine:
    post: Callable[[Callable[["Engine"], object]], None]  # From other threads: see `thread.py`.

    def __init__(
        self,
        runner: Runner,
        max_batch_tokens: int,
        max_num_seqs: int | None = None,
        *,
        share: bool = True,
        prefix_cache: bool = True,
        drafter: Drafter | None = None,
    ) -> None:
        shape = runner.backend.shape
        self.scheduler = Scheduler(
            shape.num_blocks,
            shape.block_size,
            max_batch_tokens,
            sizes=shape.bytes,
            share=share,
            prefix_cache=prefix_cache,
            max_num_seqs=max_num_seqs,
        )
        self.calls: dict[Call, dict[Job, None]] = {}  # With their jobs that are not done.
        self.steps = self.tokens_merged = 0
        self.drafter = drafter
        self.adapters = Adapters()
        self.version = 0
        self.paused = self.updated_in_pause = False
        self.missing: dict[object, str] = {}  # Places whose weights are not there, and why.
        self.live = LiveSequences(self.scheduler, self.adapters)
        self._runner: Runner | None = runner
        self._slots = Slots()
        self._in_flight: InFlight | None = None
        self._callbacks: dict[Call, Callbacks] = {}
        self._processed: list[tuple[Job, SampleFrom]] = []
        self._held = deque[Call]()  # By a pause, or behind one that changes the engine.
        self._concluding = deque[Call]()
        self._changed: dict[Call, None] = {}  # Their listeners are still to hear of it.

    @property
    def closed(self) -> bool:
        return self._runner is None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise ValueError(CLOSED)
        return self._runner

    @property
    def all_calls(self) -> list[Call]:
        return [*self.calls, *self._held]

    @property
    def wanted(self) -> bool:
        """Somebody is waiting for a step. Held calls wait even for streams that nobody reads."""
        if self.paused:
            return bool(self._concluding or self._next_held())
        return bool(self._held or self._concluding) or any(map(_WANTS_STEPS, self.calls))

    @property
    def deferring(self) -> bool:
        """A user's function is running."""
        return bool(self._callbacks) and any(
            callbacks.busy for callbacks in self._callbacks.values()
        )

    def submit(self, call: Call) -> None:
        if (call.waits_for or self._held or self.paused) and not self.closed:
            self._held.append(call)
        else:
            self._start(call)

    def cancel(self, call: Call, error: BaseException | None = None) -> None:
        """What it made is released. Whoever lent it a sequence gives that its tokens back."""
        if call in self.calls:
            self._dismiss(call)
            call.error, self._changed[call] = error, None
        for queue in (self._held, self._concluding):
            if call in queue:
                queue.remove(call)
                call.error, self._changed[call] = error, None

    def step(self) -> bool:
        """Run the model once, and then whatever has waited for the calls that ended.

        False if nothing could be done, since all wait for users' functions.
        """
        due = self._held and self._held[0].waits_for and self._has_its_turn(self._held[0])
        worked = bool(self.calls) and not (self.paused or due) and self._run_model()
        while self._concluding or (call := self._next_held()):
            if self._concluding:
                self._conclude(self._concluding.popleft())
            elif not (call and self._let_in(call)):
                break
            worked = True
        return worked

    def abort(self, calls: Iterable[Call]) -> int:
        """End their samples, even before they have begun. Returns how many calls had any."""
        self._settle()
        count, held = 0, set(self._held)
        for call in calls:
            if call in held and call.jobs and all(job.interruptible for job in call.jobs):
                self._held.remove(call)
                self._start(call)
            elif call in held:  # Its scores must wait for their turn.
                call.aborted = any(job.interruptible for job in call.jobs)
                count += call.aborted
            count += self._interrupt(call)
        return count

    def _interrupt(self, call: Call) -> bool:
        jobs = [job for job in self.calls.get(call, ()) if job.interruptible]
        self._handle([(job, job.interrupt) for job in jobs])
        return bool(jobs)

    def _next_held(self) -> Call | None:
        if self.paused:
            return next((call for call in self._held if call.waits_for), None)
        return self._held[0] if self._held else None

    def _has_its_turn(self, call: Call) -> bool:
        if call.waits_for == "all":
            return not self.calls
        return all(job.interruptible for jobs in self.calls.values() for job in jobs)

    def _let_in(self, call: Call) -> bool:
        """False if a held call must wait on."""
        if call.waits_for and not self._has_its_turn(call):
            hopeless = self.paused and not self.deferring  # A user's function may yet end a call.
            if hopeless:
                self.cancel(call, ValueError(PAUSED_WORK))
            return hopeless
        if call.waits_for:  # Tokens that the present weights have all but drawn are theirs.
            self._settle()
            if self.deferring:
                return False
        self._held.remove(call)
        self._start(call)
        if call.aborted:
            self._interrupt(call)
        return True

    def _settle(self) -> None:
        """Collect the step in flight, and launch no other."""
        if step := self._in_flight:
            self._in_flight = None
            try:
                self._collect(step, self.runner)
            except BaseException as error:
                self.recover(error, step.calls)

    def _run_model(self) -> bool:
        """Launch a step, and then collect the last, so that the device always has one to run."""
        scheduler, earlier, step, launching = self.scheduler, self._in_flight, None, False
        try:
            if self.missing:
                raise MissingWeightsError(next(iter(self.missing.values())))
            runner, self._in_flight = self.runner, None
            if earlier:
                earlier.add_placeholders()
            absent, drafter = self._wait_for_callbacks() if self._callbacks else (), self.drafter
            schedule = scheduler.schedule(absent, drafter.propose if drafter else None)
            if schedule.chunks:
                step = self._in_flight = InFlight(
                    schedule, drafter.drafts if drafter else NO_DRAFTS
                )
                launching = True
                runs = scheduler.shared_runs(schedule)
                step.launch(runner, runs, self._slots, self.adapters.has_own)
                self.steps, launching = self.steps + 1, False
            else:
                assert earlier or self.deferring, "the scheduler has work, and runs none"
                runner.copy(schedule.copies)
            scheduler.commit(schedule)
            if earlier:
                self._collect(earlier, runner)
            if step and (not runner.overlaps or step.needs_sync):
                self._in_flight = None
                self._collect(step, runner)
        except BaseException as error:
            # Once both steps are on the device, a fault may be that of either.
            others = earlier.calls if earlier and not launching else []
            self.recover(error, step.calls + others if step else [])
            self._in_flight = earlier if launching and self.calls else None
            return True
        return bool(earlier or step)

    def _collect(self, step: InFlight, runner: Runner) -> None:
        events = step.collect(runner, self._slots)
        if step.accepted:
            self.scheduler.accept(step.accepted)
        if self.drafter:
            self.drafter.note_time(step.decoded, step.drafts)
        self._handle(events)

    def _handle(self, events: list[Event]) -> None:
        for job, event in events:
            call: Call = job.caller  # type: ignore[assignment]
            if call not in self.calls or job not in self.calls[call]:
                continue
            if not job.answered:
                job.answered, self._changed[call] = True, None
                call.answered.append(job)
            try:
                actions = event()
            except Exception as error:
                self.cancel(call, error)
            else:
                self._apply(job, actions)
        for callbacks in self._callbacks.values() if self._callbacks else ():
            callbacks.dispatch()

    def _start(self, call: Call) -> None:
        self.calls[call] = {}
        try:
            self.runner  # noqa: B018 (a closed engine raises)
            for job in call.jobs:
                self.calls[call][job] = None
                self.scheduler.open(job, call)
                job.note_version(self.version)
                self._apply(job, [] if job.done else job.start())
            if not call.jobs:
                self._end(call)
        except Exception as error:
            self.cancel(call, error)

    def _end(self, call: Call) -> None:
        """All its jobs are done."""
        self._dismiss(call)
        if call.conclude:
            self._concluding.append(call)
        else:
            call.done, self._changed[call] = True, None

    def _dismiss(self, call: Call) -> None:
        for job in self.calls.pop(call):
            self._close(job)
        if call in self._callbacks:
            self._callbacks.pop(call).stop()
        if self.adapters.retired:
            self.free_adapters()
        if not self.calls:  # Nobody wants what is in flight, or what the slots hold.
            self._in_flight = None
            self._clear_slots()

    def _conclude(self, call: Call) -> None:
        assert call.conclude
        try:
            call.conclude(self)
            call.done = True
        except BaseException as error:
            call.error = error
        self._changed[call] = None

    def recover(self, error: BaseException, suspects: Iterable[Any] = ()) -> None:
        """Blocks may be indexed and not written, so all cache goes. With no suspect, all fail."""
        failed, self._in_flight = dict.fromkeys(suspects) or list(self.calls), None
        self.drop_cache()
        self._clear_slots()
        for call in failed:
            self.cancel(call, error)

    def announce(self) -> None:
        """Tell the listeners of the calls that have events."""
        if self._changed:
            changed, self._changed = self._changed, {}
            for call in tell_listeners(changed):
                self.cancel(call)

    def running(self, call: Call) -> bool:
        return any(job.running for job in self.calls[call])

    def free_adapters(self) -> None:
        if self._runner:
            used = (job.adapter_slot for jobs in self.calls.values() for job in jobs)
            self.adapters.sweep(self._runner.model, used)

    def fork(self, parent: TokenSequence, children: list[TokenSequence]) -> None:
        """Of a branch."""
        self.live.fork(parent, children)

    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None:
        """A branch has lost some of its tokens."""
        self.live.rebase(sequence, tokens)

    def free(self, sequence: TokenSequence) -> None:
        """Release a branch's sequence, and end the job that has borrowed it."""
        if isinstance(job := sequence.request, Job):
            self._apply(job, job.abort(sequence))
        self.live.release(sequence)

    def drop_cache(self) -> None:
        self.scheduler.drop_cache(list(self.live))

    def release_cache(self) -> None:
        runner = self.runner
        self.drop_cache()
        self._clear_slots()
        runner.release()

    def close(self) -> None:
        backend, self._runner = self._runner and self._runner.backend, None
        self.drafter = None
        self.recover(ValueError(CLOSED), [*self.calls, *self._held, *self._concluding])
        if backend:  # After the weights are gone, since a GPU's allocator keeps what is freed.
            backend.release()

    def _clear_slots(self) -> None:
        self._slots.forget()
        self._slots = Slots()

    def _apply(self, job: Job, actions: list[Action]) -> None:
        scheduler, live = self.scheduler, self.live
        call: Call = job.caller  # type: ignore[assignment]
        for action in actions:
            match action:
                case Emit(delta):
                    call.wants_steps = not call.backpressure
                    call.deltas.append((job, delta))
                    self._changed[call] = None
                case Fail(error):
                    self.cancel(call, error)
                case Run(sequence):
                    live.run(sequence, job)
                case RecordUsage(sequence, count, footprint):
                    footprint.usage.record(scheduler.cache, sequence, count, footprint)
                case Accept(sequence, count):
                    scheduler.accept([(sequence, count)])
                case Pause(sequence):
                    scheduler.pause(sequence)
                case Release(sequence):
                    live.release(sequence)
                case Fork(parent, children):
                    live.fork(parent, children, job)
                case Borrow(sequence, _) if sequence.released:
                    job.abort(sequence)
                case Borrow(sequence, tokens):
                    sequence.rewinds = True
                    live.rebase(sequence, tokens)
                    live.run(sequence, job)
                case Follow(leader, sequence, tokens, run):
                    sequence.rewinds = True
                    live.follow(leader, sequence, tokens, job if run else None)
                case Return(sequence):
                    scheduler.remove(sequence)
                    if sequence.computed == sequence.length:  # It ran a row past its end.
                        scheduler.rewind(sequence, sequence.length - 1)
                    live.lay_aside(sequence)
                case Keep(sequences):
                    live.keep(sequences)
                case Merged(count):
                    self.tokens_merged += count
                case Defer():
                    self._callbacks_of(call).backlog.append((job, action))
                case SampleFrom():
                    self._processed.append((job, action))
        if job.done and job in self.calls.get(call, ()):
            del self.calls[call][job]
            self._close(job)
            call.ended.append(job)
            self._changed[call] = None
            if len(call.ended) == len(call.jobs):
                self._end(call)

    def _sample_processed(self) -> None:
        waiting, self._processed = self._processed, []
        for first in range(0, len(waiting), _PROCESSED_ROWS):
            some, wanted = waiting[first : first + _PROCESSED_ROWS], list[int]()
            for row, (_, one) in enumerate(some):
                wanted += *self._slots.transient([one.metadata], one.sampled), row, one.position
            logits, processed = [one.logits for _, one in some], [one.processed for _, one in some]
            sampled = self.runner.sample(self._slots.end(wanted), logits, processed)
            self._handle(
                [(job, partial(_then, one, sampled, row)) for row, (job, one) in enumerate(some)]
            )

    def _callbacks_of(self, call: Call) -> Callbacks:
        def resume(events: list[Event], _: Engine) -> None:
            callbacks.busy = False
            self._handle(events)
            try:
                self._sample_processed()
            except Exception as error:
                self.cancel(call, error)

        if call not in self._callbacks:
            callbacks = Callbacks(self, lambda events: self.post(partial(resume, events)))
            self._callbacks[call] = callbacks
        return self._callbacks[call]

    def _wait_for_callbacks(self) -> set[Call]:
        """The calls that sit this step out, so that rows of logits do not pile up for them."""
        scheduler, behind = self.scheduler, set()
        for call, callbacks in self._callbacks.items():
            if len(callbacks.backlog) >= scheduler.max_num_seqs:
                behind.add(call)
            if callbacks.stalled and any(
                one.caller is not call for one in scheduler.shares.waiting
            ):
                for sequence in [one for job in self.calls[call] for one in job.running]:
                    if call in behind or sequence.computed == sequence.length:
                        scheduler.preempt(sequence)
        return behind

    def _close(self, job: Job) -> None:
        owned = [sequence for sequence in job.sequences if not sequence.rewinds]
        borrowed = [sequence for sequence in job.sequences if sequence.rewinds]
        self.scheduler.close(job)
        for sequence in borrowed:
            self.live.lay_aside(sequence)  # type: ignore[arg-type]
        for sequence in owned:
            self.live.release(sequence)  # type: ignore[arg-type]


def _then(action: SampleFrom, sampled: SamplerOutput, row: int) -> list[Action]:
    return action.then(*checked(sampled, slice(row, row + 1)))
