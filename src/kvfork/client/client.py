"""A running model, as the threads and tasks that use it hold it."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from kvfork.backends.classifier import Classifier
from kvfork.backends.devices import finish_queued
from kvfork.client.changes import Change
from kvfork.client.figures import Load, WorkerState, load_of, stats_of
from kvfork.client.forest import Forest
from kvfork.engine.adapters import LoadedAdapter, check_loaded
from kvfork.engine.call import Call, CallCancelledError, Listener
from kvfork.engine.engine import CLOSED, Engine
from kvfork.engine.limits import Limits
from kvfork.engine.thread import Core, EngineThread
from kvfork.loading.loader import LoadedModel
from kvfork.loading.sources.updates import open_lora, open_weights
from kvfork.loading.weights.lora import CheckedAdapter
from kvfork.loading.weights.repository import Hub
from kvfork.loading.weights.update import WeightChecker, WeightUpdate
from kvfork.outputs import Stats
from kvfork.text.vocabulary import Vocabulary

T = TypeVar("T")
U = TypeVar("U", bound=WeightUpdate | None)


@dataclass(frozen=True)
class Facts:
    """All that a client needs of a model, without its weights. See `LoadedModel`."""

    limits: Limits
    checker: WeightChecker
    backend: str
    implementation: str
    arithmetic: str
    sampling_defaults: dict[str, Any]
    dtype: torch.dtype
    quantization: str | None
    kv_dtype: str
    hub: Hub
    num_blocks: int
    max_num_seqs: int
    prefix_cache: bool

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        backend, options = model.engine.runner.backend, model.options
        return cls(
            model.limits, model.checker, backend.name, model.implementation, model.arithmetic,
            model.sampling_defaults, backend.shape.dtype, model.quantization, options.kv_dtype,
            options.hub, backend.shape.num_blocks, model.engine.scheduler.max_num_seqs,
            options.prefix_cache and options.share,
        )  # fmt: skip


class Client:
    """Any thread may use it. The model stops when this is closed, or when nothing refers to it."""

    classifier: Classifier | None

    def __init__(self, facts: Facts, core: Core, thread: EngineThread[Any]) -> None:
        self.facts, self.limits, self.tokenizer = facts, facts.limits, facts.limits.tokenizer
        self.checker, self.settings = facts.checker, facts.checker.settings
        self.vocabulary = Vocabulary(self.tokenizer)
        self._core = core  # Other threads read single attributes, and no more.
        self._thread = thread
        self.closer = weakref.finalize(self, thread.stop)
        self.forest = Forest(thread, self.limits)

    @property
    def version(self) -> int:
        return self._core.version

    @property
    def paused(self) -> bool:
        return self._core.paused

    @property
    def workers(self) -> list[WorkerState]:
        raise NotImplementedError

    @property
    def loras(self) -> Mapping[str, LoadedAdapter]:
        raise NotImplementedError

    def stats(self) -> Stats:
        raise NotImplementedError

    def loads(self) -> tuple[Load, dict[int, Load]]:
        """That of all workers together, and that of each one that is up."""
        raise NotImplementedError

    def digest(self) -> str:
        """Of the present weights."""
        raise NotImplementedError

    def local(self, feature: str) -> "LocalClient":
        """For what needs the engine in this process."""
        raise ValueError(f"{feature} needs one engine in this process, so no data_parallel_size")

    def sending(self, update: U) -> AbstractContextManager[U]:
        """Around a change of the weights. It gives the update in a form that can reach them."""
        return nullcontext(update)

    def check_lora(self, name: str | None) -> None:
        check_loaded(name, self.loras)

    def check_open(self) -> None:
        if not self.closer.alive:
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

    def post(self, command: Callable[[Core], object]) -> None:
        """Run something between two steps, after all that has been posted so far."""
        self._thread.post(command)
        self._thread.wake()

    def abort(self, calls: Iterable[Call] | None = None) -> int:
        """End their samples, or all, with what they have drawn. Returns how many calls had any."""
        return self._thread.ask(lambda core: core.abort(core.all_calls if calls is None else calls))  # type: ignore[no-any-return]

    def checked_lora(self, adapter: object) -> CheckedAdapter:
        self.check_open()
        checked = self.checker.lora.check(open_lora(adapter, self.facts.hub))
        if not checked.factors:
            raise ValueError("the LoRA has no layer of this model's text")
        return checked

    def checked(self, weights: object) -> WeightUpdate:
        """New weights, ready for another thread to read."""
        self.check_open()
        return self.checker.check(open_weights(weights, self.facts.hub))

    def close(self) -> None:
        self._thread.stop()
        self.closer.detach()


class LocalClient(Client):
    """Of one engine, in this process."""

    def __init__(self, model: LoadedModel) -> None:
        engine, runner = model.engine, model.engine.runner
        self.resident = model.resident  # Only the engine's thread may use it.
        self.classifier = model.resident.classifier
        self.device, self._adapters = runner.backend.device, engine.adapters
        finish_queued(self.device)
        facts = Facts.of(model)
        super().__init__(facts, engine, EngineThread(engine, uses_torch=runner.uses_torch))

    @property
    def workers(self) -> list[WorkerState]:
        return [WorkerState(self._thread.alive)]

    @property
    def loras(self) -> Mapping[str, LoadedAdapter]:
        return self._adapters.named

    def stats(self) -> Stats:
        return self.ask(stats_of)

    def loads(self) -> tuple[Load, dict[int, Load]]:
        return (load := self.ask(load_of)), {0: load}

    def digest(self) -> str:
        return self.ask(lambda _: self.resident.fingerprint.digest())

    def local(self, feature: str) -> "LocalClient":
        return self

    def checked(self, weights: object) -> WeightUpdate:
        update = super().checked(weights)
        finish_queued(self.device)
        return update

    def tell(self, *commands: Callable[[Engine], object]) -> None:
        """As `post`, with all of the engine."""
        self._thread.inbox.extend(commands)
        self._thread.wake()

    def ask(self, question: Callable[[Engine], T]) -> T:
        """Likewise, and it waits for the answer."""
        return self._thread.ask(question)

    def apply(self, change: Change[T], engine: Engine) -> T:
        return change.apply(engine, self.resident)
