"""The runs behind the report's charts: one setting varies, and the others stay."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import chain

from kvfork.planner.metrics import POLICIES, ReplaySettings
from kvfork.planner.runs import PlanRun, run_all
from kvfork.planner.summary import Plan
from kvfork.planner.traffic import Traffic

_SAMPLES = (1, 2, 4, 8, 16)
_BLOCK_SIZES = (8, 16, 32, 64, 128, 256)
_POOLS = {"cow": (0.33, 0.67, 1.0), "unshared": (0.5, 0.75, 1.0)}  # Shares of a policy's peak.
_EXCERPT_TOKENS = 1_500_000  # Keeps each replay for a chart to about a second.
_OUTPUT_WEIGHT = 16  # A sampled token costs a replay about as much as a block of prompt.


@dataclass(frozen=True)
class Curve:
    runs: list[PlanRun]
    requests: int  # How many were replayed.


@dataclass(frozen=True)
class Curves:
    by_n: Curve
    by_block_size: Curve
    by_memory: Curve


def make_curves(plan: Plan, *, progress: bool) -> Curves:
    """Take each curve from the plan's sweeps, or else replay the requests around the peak."""
    focus, excerpt = plan.focus.settings, _excerpt(plan)
    known = {run.settings: run for run in plan.runs}
    replayed: dict[ReplaySettings, PlanRun] = {}

    def on_excerpt(sweep: list[ReplaySettings]) -> Curve:
        missing = [settings for settings in sweep if settings not in replayed]
        for run in run_all(excerpt, plan.cache, missing, list(POLICIES), progress=progress):
            replayed[run.settings] = run
        return Curve([replayed[settings] for settings in sweep], len(excerpt.requests))

    # A saving is measured in an unlimited pool, since every policy fills a small one.
    def saving_curve(name: str, usual: tuple[int, ...]) -> Curve:
        values = {getattr(settings, name) for settings in known}
        values.update(usual if len(values) == 1 else ())
        sweep = [replace(focus, num_blocks=None, **{name: value}) for value in sorted(values)]
        if all(s in known and len(known[s].policies) == len(POLICIES) for s in sweep):
            return Curve([known[s] for s in sweep], len(plan.traffic.requests))
        return on_excerpt(sweep)

    pools = [run for s, run in known.items() if replace(s, num_blocks=focus.num_blocks) == focus]
    if len(pools) > 1:
        pools.sort(key=lambda run: run.settings.num_blocks or 0)
        by_memory = Curve(pools, len(plan.traffic.requests))
    else:
        peaks = on_excerpt([replace(focus, num_blocks=None)]).runs[0].policies
        # No pool is too small for a request, since one that is turned away preempts nobody.
        longest = max(r.prompt_length + max(r.output_lengths) for r in excerpt.requests)
        least = -(-longest // focus.block_size)
        within = plan.cache.of_blocks(focus.block_size).blocks_within
        sizes = {
            max(least, round(share * within(peaks[policy].peak_bytes)))
            for policy, shares in _POOLS.items()
            for share in shares
        }
        by_memory = on_excerpt([replace(focus, num_blocks=size) for size in sorted(sizes)])
    return Curves(saving_curve("n", _SAMPLES), saving_curve("block_size", _BLOCK_SIZES), by_memory)


def _excerpt(plan: Plan) -> Traffic:
    """As many of the requests that lead up to the peak as replay in a moment."""
    requests, metrics = plan.traffic.requests, next(iter(plan.focus.policies.values()))
    peak_ms = (metrics.timeline.index(max(metrics.timeline)) + 1) * metrics.interval_ms
    peak = bisect_right(requests, peak_ms * 1000, key=lambda request: request.arrival_us)
    chosen, budget = [], _EXCERPT_TOKENS
    for index in chain(reversed(range(peak)), range(peak, len(requests))):
        chosen.append(index)
        budget -= requests[index].prompt_length
        budget -= _OUTPUT_WEIGHT * sum(requests[index].output_lengths)
        if budget <= 0:
            break
    return replace(plan.traffic, requests=requests[min(chosen) : max(chosen) + 1])
