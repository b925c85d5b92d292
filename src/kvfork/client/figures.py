"""What an engine tells of itself."""

from dataclasses import dataclass, replace

from kvfork.engine.engine import Engine
from kvfork.outputs import Stats


@dataclass(frozen=True)
class Load:
    """As a server shows it: what only idle branches hold is cache, which gives way to any call."""

    stats: Stats
    blocks_saved: int  # Further blocks that no sharing would take.
    running: int  # Calls.
    waiting: int


@dataclass(frozen=True)
class WorkerState:
    up: bool
    restarts: int = 0


def load_of(engine: Engine) -> Load:
    stats, running = stats_of(engine), sum(map(engine.running, engine.calls))
    waiting = sum(bool(call.jobs) for call in engine.all_calls) - running
    idle = engine.scheduler.idle_usage()
    stats = replace(
        stats,
        blocks_used=stats.blocks_used - idle.blocks,
        blocks_cached=stats.blocks_cached + idle.blocks,
        bytes_used=stats.bytes_used - idle.bytes,
        states_used=stats.states_used - idle.states,
    )
    saved = engine.scheduler.logical_blocks() - idle.logical_blocks - stats.blocks_used
    return Load(stats, saved, running, waiting)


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
