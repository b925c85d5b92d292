"""A running engine, as the threads and tasks that use it hold it."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from kvfork.backends.devices import finish_queued
from kvfork.client.forest import Forest
from kvfork.engine.adapters import LoadedAdapter
from kvfork.engine.call import Call, CallCancelledError, Listener
from kvfork.engine.engine import CLOSED, Engine
from kvfork.engine.thread import EngineThread
from kvfork.loading.loader import LoadedModel
from kvfork.loading.sources.updates import open_lora, open_weights
from kvfork.loading.weights.update import WeightUpdate
from kvfork.outputs import Stats
from kvfork.text.vocabulary import Vocabulary

T = TypeVar("T")


class Client:
    """Any thread may use it. The engine stops when this is closed, or when nothing refers to it."""

    def __init__(self, model: LoadedModel) -> None:
        self.limits, self.tokenizer = model.limits, model.limits.tokenizer
        self.vocabulary = Vocabulary(self.tokenizer)
        self.resident = model.resident  # Only the engine's thread may use it.
        self.arithmetic = model.arithmetic
        self.settings = model.settings
        self.checker = model.checker
        self.sampling_defaults = model.sampling_defaults
        self.dtype = model.engine.runner.backend.shape.dtype
        self.quantization, self._hub = model.quantization, model.options.hub
        self.kv_dtype = model.options.kv_dtype
        self._engine = model.engine  # Other threads read single attributes, and no more.
        self._device = model.engine.runner.backend.device
        finish_queued(self._device)
        self._thread = EngineThread(model.engine)
        self._stop = weakref.finalize(self, self._thread.stop)
        self.forest = Forest(self._thread, self.limits)

    @property
    def alive(self) -> bool:
        return self._thread.alive

    @property
    def version(self) -> int:
        return self._engine.version

    @property
    def paused(self) -> bool:
        return self._engine.paused

    @property
    def loras(self) -> Mapping[str, LoadedAdapter]:
        return self._engine.adapters.named

    def check_lora(self, name: str | None) -> None:
        self._engine.adapters.check(name)

    def check_open(self) -> None:
        if not self._stop.alive:
            raise ValueError(CLOSED)

    def submit(self, call: Call, listener: Listener) -> None:
        """It starts by the next `wake`. Whoever submits a call sees it end, or cancels it."""
        self._thread.make_way()
        call.listener = listener
        call.begin()
        self._thread.post(lambda engine: engine.submit(call))

    def wake(self) -> None:
        self._thread.wake()

    def resume(self, call: Call) -> None:
        """Ask for the steps of a call with backpressure."""
        self._thread.make_way()
        call.wants_steps = True
        self._thread.wake()

    def cancel(self, call: Call) -> None:
        """Undo a call at whatever point it has reached. It does not wait for the engine."""
        self._thread.post(lambda engine: engine.cancel(call, CallCancelledError()))
        call.undo()  # After that, or the next call on its branches might arrive first.
        self._thread.wake()

    def post(self, command: Callable[[Engine], object]) -> None:
        """As `ask`, but it does not wait."""
        self._thread.post(command)
        self._thread.wake()

    def ask(self, question: Callable[[Engine], T]) -> T:
        """Run something between two steps, after all that has been posted so far."""
        return self._thread.ask(question)

    def stats(self) -> Stats:
        return self.ask(stats_of)

    def abort(self, calls: Iterable[Call] | None = None) -> int:
        """End their samples, or all, with what they have drawn. Returns how many calls had any."""
        return self.ask(lambda engine: engine.abort(engine.all_calls if calls is None else calls))

    def load_lora(self, name: str, adapter: object) -> None:
        self.check_open()
        checked = self.checker.lora.check(open_lora(adapter, self._hub))
        if not checked.factors:
            raise ValueError("the LoRA has no layer of this model's text")
        self.ask(partial(self.resident.load_lora, name=name, adapter=checked))

    def checked(self, weights: object) -> WeightUpdate:
        """New weights, ready for the engine's thread to read."""
        self.check_open()
        update = self.checker.check(open_weights(weights, self._hub))
        finish_queued(self._device)
        return update

    def close(self) -> None:
        self._thread.stop()
        self._stop.detach()


def stats_of(engine: Engine) -> Stats:
    scheduler = engine.scheduler
    return Stats(
        blocks_total=scheduler.num_blocks,
        blocks_used=scheduler.pool.used,
        blocks_cached=scheduler.pool.cached,
        peak_blocks_used=scheduler.pool.peak_used,
        cow_copies=scheduler.pool.cow_copies,
        preemptions=scheduler.preemptions,
        tokens_computed=scheduler.tokens_computed,
        prefix_hit_tokens=scheduler.prefix_hit_tokens,
        bytes_total=scheduler.cache.capacity,
        bytes_used=scheduler.cache.used,
        peak_bytes_used=scheduler.cache.peak_used,
        states_used=scheduler.cache.states_used,
        peak_states_used=scheduler.cache.peak_states_used,
        tokens_merged=engine.tokens_merged,
        steps=engine.steps,
        tokens_drafted=scheduler.tokens_drafted,
        tokens_accepted=scheduler.tokens_accepted,
    )
