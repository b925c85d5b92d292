"""Replays under several settings and policies, behind one progress bar."""

import sys
from dataclasses import dataclass

from tqdm import tqdm

from kvfork.planner.cache_size import CacheSize
from kvfork.planner.metrics import ReplayMetrics, ReplaySettings
from kvfork.planner.replay import replay
from kvfork.planner.traffic import Traffic


@dataclass(frozen=True)
class PlanRun:
    settings: ReplaySettings
    policies: dict[str, ReplayMetrics]


def run_all(
    traffic: Traffic,
    cache: CacheSize,
    sweep: list[ReplaySettings],
    policies: list[str],
    *,
    progress: bool,
) -> list[PlanRun]:
    hashed = traffic.hashed

    def same_as(settings: ReplaySettings, policy: str) -> str:
        # With no known prefix and no preemption, the prefix cache has nothing to do.
        idle = policy == "cow+prefix" and not hashed and settings.num_blocks is None
        return "cow" if idle else policy

    needed = dict.fromkeys((s, same_as(s, policy)) for s in sweep for policy in policies)
    tokens = {n: sum(sum(r.samples(n)) for r in traffic.requests) for n in {s.n for s in sweep}}
    with tqdm(
        total=sum(tokens[settings.n] for settings, _ in needed),
        desc="replaying",
        unit=" tokens",
        unit_scale=True,
        delay=2,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        leave=False,
        disable=not progress,
    ) as bar:
        done = {key: replay(traffic, cache, *key, bar.update) for key in needed}
    return [PlanRun(s, {policy: done[s, same_as(s, policy)] for policy in policies}) for s in sweep]
