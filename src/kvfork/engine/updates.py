"""Changes of weights and adapters, between two steps, and what becomes of the cache."""

from collections.abc import Iterable
from typing import Literal, get_args

from kvfork.backends.devices import finish_queued
from kvfork.engine.engine import Engine
from kvfork.engine.job import Job
from kvfork.engine.sequence import TokenSequence
from kvfork.models.lora import Placed
from kvfork.models.pieces import Piece

Running = Literal["wait", "keep", "recompute", "abort"]  # What samples that have begun do.
_CUT_SHORT = "load_weights was cut short, so the weights are mixed: repeat it"
_RELEASED = "the weights have been released: load all of them first"


def check_running(running: object) -> Running:
    for known in get_args(Running):
        if running == known:
            return known  # type: ignore[no-any-return]
    raise ValueError(f'running must be "wait", "keep", "recompute" or "abort", not {running!r}')


def pause(engine: Engine, running: Running) -> None:
    if running == "abort":
        engine.abort(list(engine.calls))
    elif running == "recompute":
        engine.drop_cache()
    if not engine.paused:
        engine.paused, engine.updated_in_pause = True, False


def resume(engine: Engine) -> None:
    engine.runner  # noqa: B018 (a closed engine raises)
    engine.paused = False


def load_weights(
    engine: Engine,
    places: set[object],
    pieces: Iterable[Piece],
    adapter: Placed,
    version: int | None,
    running: Running,
) -> int:
    """`adapter` becomes the model's own. Returns the version."""
    runner, written = engine.runner, {*places, "adapter"}
    if running == "abort":
        engine.abort(list(engine.calls))
    engine.adapters.epoch += 1
    drawn = _jobs_that_drew(engine)
    if running == "keep" and engine.calls:
        _keep_cache(engine, drawn)
    else:
        _drop_cache(engine, drawn)
    engine.missing = dict.fromkeys(written, _CUT_SHORT) | engine.missing
    runner.model.load(pieces)
    engine.adapters.set_own(runner.model, adapter)
    finish_queued(runner.backend.device)
    engine.missing = {place: why for place, why in engine.missing.items() if place not in written}
    if version is None:
        version = engine.version + (not (engine.paused and engine.updated_in_pause))
    engine.version, engine.updated_in_pause = version, True
    for jobs in engine.calls.values():
        for job in jobs:
            job.note_version(version)
    return version


def release_weights(engine: Engine, places: set[object]) -> None:
    """`places` are all that the model has."""
    engine.missing = dict.fromkeys(places, _RELEASED)
    engine.runner.model.release()
    engine.release_cache()


def load_lora(engine: Engine, name: str, adapter: Placed, digest: str) -> None:
    engine.adapters.add(engine.runner.model, name, adapter, digest)
    finish_queued(engine.runner.backend.device)
    _forget(engine, name)


def unload_lora(engine: Engine, name: str) -> None:
    engine.runner  # noqa: B018 (a closed engine raises)
    engine.adapters.remove(name)
    _forget(engine, name)


def _forget(engine: Engine, name: str) -> None:
    """Calls that have begun go on with the adapter that had the name. Branches lose its cache."""
    engine.live.renew([one for one in engine.live if one.base.lora == name and not one.request])
    engine.free_adapters()


def _jobs_that_drew(engine: Engine) -> set[Job]:
    """Each is asked once, since it may look through all its samples."""
    requests = {sequence.request for sequence in engine.live}
    return {job for job in requests if isinstance(job, Job) and job.has_drawn}


def _drop_cache(engine: Engine, drawn: set[Job]) -> None:
    """Every sequence moves to the new epoch."""
    engine.drop_cache()
    for sequence in engine.live:
        sequence.stamp = sequence.stamp._replace(epoch=engine.adapters.epoch)
        job = sequence.request
        if job in drawn:
            sequence.old_routes = True
        else:
            sequence.routes = []
            sequence.record_routes(job.routes_from if isinstance(job, Job) else None)


def _keep_cache(engine: Engine, drawn: set[Job]) -> None:
    """Jobs that have drawn a token keep their cache, under the stamp that it has."""
    waiting: list[tuple[TokenSequence, Job]] = [
        (one, job)
        for one in engine.live
        if isinstance(job := one.request, Job) and job not in drawn
    ]
    held = [(one.stamp, one.sample, one.samples) for one, _ in waiting]
    for sequence, _ in waiting:
        engine.scheduler.remove(sequence)
    # One on a replaced adapter is no relative of those that have its name.
    current = engine.adapters.stamp
    replaced = {one for one, _ in waiting if one.stamp.serial != current(one.base.lora).serial}
    engine.live.renew([one for one in engine.live if not (one.request or one in replaced)])
    for (sequence, job), (stamp, sample, samples) in zip(waiting, held, strict=True):
        if sequence in replaced:
            engine.live.renew([sequence])
        sequence.stamp = stamp._replace(epoch=engine.adapters.epoch)
        sequence.sample, sequence.samples = sample, samples
        sequence.record_routes(job.routes_from)
        engine.scheduler.add(sequence, job)
