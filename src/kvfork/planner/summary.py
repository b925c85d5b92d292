"""A finished plan, as data for programs and as sentences and a table for people."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from kvfork.planner.cache_size import CacheSize
from kvfork.planner.metrics import ReplayMetrics, ReplaySettings
from kvfork.planner.runs import PlanRun
from kvfork.planner.traffic import Traffic

FORMAT_VERSION = 1
GIB = 2**30
_HEADINGS = (
    "policy",
    "peak GiB",
    "saved",
    "waste GiB",
    "cached GiB",
    "prefix hits",
    "wait p50",
    "wait p99",
    "preemptions",
    "rejected",
)
_OF_WORKERS = ("in all GiB", "busiest: tokens", "requests")

_PHRASES = {
    "unshared": "without sharing",
    "cow": "with copy-on-write",
    "cow+prefix": "with copy-on-write and the prefix cache",
}


@dataclass(frozen=True)
class Plan:
    traffic: Traffic
    cache: CacheSize
    runs: list[PlanRun]

    @property
    def focus(self) -> PlanRun:
        """The run that the answer is about: the first with the most samples, memory and workers."""
        n = max(run.settings.n for run in self.runs)
        first = next(run.settings for run in self.runs if run.settings.n == n)
        alike = [
            r for r in self.runs if (r.settings.n, r.settings.block_size) == (n, first.block_size)
        ]
        return max(alike, key=lambda run: (run.settings.num_blocks or 0, run.settings.workers))

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_length for request in self.traffic.requests)

    @property
    def output_tokens(self) -> int:
        return sum(sum(request.output_lengths) for request in self.traffic.requests)

    def pool(self, settings: ReplaySettings) -> int:
        """The bytes of a limited pool."""
        return self.cache.of_blocks(settings.block_size).pool(settings.num_blocks or 0)


def as_dict(plan: Plan) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "requests": len(plan.traffic.requests),
        "failed_requests": plan.traffic.failed,
        "prompt_tokens": plan.prompt_tokens,
        "output_tokens": plan.output_tokens,
        "kv_bytes_per_token": plan.cache.bytes_per_token,
        "window": plan.cache.window or None,
        "window_bytes_per_token": plan.cache.window_bytes_per_token,
        "state_bytes_per_sample": plan.cache.state_bytes,
        "weight_bytes": plan.cache.weight_bytes,
        "notes": list(notes(plan)),
        "runs": [_run_as_dict(plan, run) for run in plan.runs],
    }


def _run_as_dict(plan: Plan, run: PlanRun) -> dict[str, Any]:
    settings, policies = run.settings, {}
    for policy, metrics in run.policies.items():
        figures = asdict(metrics)
        del figures["timeline"], figures["interval_ms"]
        policies[policy] = {
            "peak_blocks": figures.pop("peak_blocks"),
            "peak_bytes": figures.pop("peak_bytes"),
            "waste_bytes": figures.pop("waste_slots") * plan.cache.bytes_per_token,
            **figures,
        }
    memory = settings.num_blocks and plan.pool(settings)
    return {"settings": {**asdict(settings), "kv_memory": memory}, "policies": policies}


def as_text(plan: Plan) -> str:
    lines = [answer(plan), scope(plan)]
    for run in plan.runs:
        rows = table(plan, run)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", caption(plan, run.settings)]
        for name, *cells in rows:
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    return "\n".join([*lines, "", *(f"- {note}" for note in notes(plan))])


def answer(plan: Plan) -> str:
    policies = plan.focus.policies
    # Live blocks are what a pool must hold. The prefix cache lowers them only by keeping others.
    policy = "cow" if "cow" in policies else [*policies][-1]
    text, ours = _peak(plan, policy), policies[policy]
    if ours.state_bytes:
        share, states = (
            ours.state_bytes / ours.peak_bytes,
            ours.state_bytes // plan.cache.state_bytes,
        )
        text += f" Recurrent state is {share:.0%} of that peak, in {states:,} states."
    if plan.focus.settings.workers > 1 and ours.steps:
        text += f" {_across_workers(plan, ours)}"
    return text


def _across_workers(plan: Plan, ours: ReplayMetrics) -> str:
    text = f"That is on the fullest worker; all together peak at {_size(ours.total_peak_bytes)}."
    if plan.traffic.hashed and (cached := plan.focus.policies.get("cow+prefix")):
        text += f" The prefix cache hits {_hits(plan, cached)} of prompt tokens."
    return text


def _peak(plan: Plan, policy: str) -> str:
    settings, policies = plan.focus.settings, plan.focus.policies
    ours, baseline = policies[policy], policies.get("unshared") if policy != "unshared" else None
    spread = f" on {settings.workers:,} workers" if settings.workers > 1 else ""
    lead = f"At {_samples(plan, settings)} and {settings.step_ms:g} ms a step{spread}, this traffic"
    peak = _size(ours.peak_bytes)
    if settings.num_blocks is None:
        text = f"{lead} needs {peak} of cache {_PHRASES[policy]}"
        if baseline is None:
            return f"{text}."
        if baseline.peak_bytes == ours.peak_bytes:
            return f"{text}, the same as without sharing."
        return (
            f"{text}, against {_size(baseline.peak_bytes)} without sharing: "
            f"{saving(plan.focus, policy):.0f}% less."
        )
    pool = _size(plan.pool(settings))
    if ours.rejected == len(plan.traffic.requests):
        return f"No request of this traffic fits in {pool} of cache."
    text = (
        f"{lead} peaks at {peak} of {pool} {_PHRASES[policy]}, with {ours.preemptions:,} "
        f"preemptions and a p99 wait of {duration(ours.wait_ms.p99)}"
    )
    if baseline is not None:
        wait = duration(baseline.wait_ms.p99)
        text += f", against {baseline.preemptions:,} and {wait} without sharing"
    return text + (f"; requests that can never fit: {ours.rejected:,}." if ours.rejected else ".")


def scope(plan: Plan) -> str:
    state = f", and {plan.cache.state_bytes:,} of state a sample" if plan.cache.state_bytes else ""
    return (
        f"{len(plan.traffic.requests):,} requests, {plan.prompt_tokens:,} prompt and "
        f"{plan.output_tokens:,} output tokens; "
        f"{plan.cache.bytes_per_token:,} bytes of cache a token{state}."
    )


def caption(plan: Plan, settings: ReplaySettings) -> str:
    blocks = settings.num_blocks
    pool = "unlimited memory"
    if blocks is not None:
        pool = f"{_size(plan.pool(settings))} ({blocks:,} blocks)"
    if settings.workers > 1:
        pool = f"{settings.workers:,} workers with {pool} each"
    return (
        f"{_samples(plan, settings)}, block size {settings.block_size}, {pool}, "
        f"{settings.step_ms:g} ms a step"
    )


def table(plan: Plan, run: PlanRun) -> list[tuple[str, ...]]:
    """The headings, and a row for each policy."""
    rows = [(*_HEADINGS, *_OF_WORKERS), *_rows(plan, run)]
    return rows if run.settings.workers > 1 else [row[: len(_HEADINGS)] for row in rows]


def _rows(plan: Plan, run: PlanRun) -> Iterator[tuple[str, ...]]:
    for policy, metrics in run.policies.items():
        saved = saving(run, policy)
        yield (
            policy,
            _gib(metrics.peak_bytes),
            "-" if saved is None or policy == "unshared" else f"{saved:.1f}%",
            _gib(metrics.waste_slots * plan.cache.bytes_per_token),
            _gib(metrics.peak_cached_bytes),
            _hits(plan, metrics),
            duration(metrics.wait_ms.p50),
            duration(metrics.wait_ms.p99),
            f"{metrics.preemptions:,}",
            f"{metrics.rejected:,}",
            _gib(metrics.total_peak_bytes),
            f"{metrics.imbalance.tokens_computed:.2f}x",
            f"{metrics.imbalance.requests:.2f}x",
        )


def saving(run: PlanRun, policy: str) -> float | None:
    """The percentage by which a policy's peak is below that of no sharing."""
    baseline = run.policies.get("unshared")
    if baseline is None or not baseline.peak_bytes:
        return None
    return 100 * (1 - run.policies[policy].peak_bytes / baseline.peak_bytes)


def notes(plan: Plan) -> Iterator[str]:
    """What the figures assume, and what they leave out."""
    traffic, settings = plan.traffic, plan.focus.settings
    if traffic.timed:
        steps = " or ".join(dict.fromkeys(f"{run.settings.step_ms:g}" for run in plan.runs))
        yield (
            f"Assumption: every step takes {steps} ms (--step-ms). The peak depends on this "
            "strongly, so give your server's time per output token."
        )
    elif settings.max_num_seqs is None and len(traffic.requests) > 1:
        yield (
            "Warning: the requests have no times, so all arrive at once and the peak says little. "
            "Give --request-rate or --max-num-seqs, or name a column with --time-column."
        )
    else:
        yield (
            "The requests have no times, so all arrive at once. Waits assume that every step "
            "takes the time given (--step-ms)."
        )
    yield "Sizes are per device, without weights. The peak counts live blocks, not cached ones."
    several = any(run.settings.workers > 1 for run in plan.runs)
    if several:
        yield (
            'Peak, waste and cached are of the fullest worker. "In all" is the most that all held '
            'at once, on one device of each. "Busiest" is the most tokens that a worker computed, '
            "and the most requests that one served, over the mean."
        )
    if weights := plan.cache.weight_bytes:
        where = "for each worker, on all its devices" if several else "on all devices"
        yield f"The weights take {_size(weights)} more, {where} together."
    if any(len(request.samples(settings.n)) > 1 for request in traffic.requests):
        yield (
            "Samples are taken to differ from their first token on. Where they are merged, as in "
            "the server and batch jobs, these figures are an upper bound."
        )
    yield from traffic.notes
    if "cow+prefix" in plan.focus.policies and not traffic.hashed:
        yield "No request has hash ids, so no two prompts are taken to share a prefix."
    if own := sum(request.n is not None for request in traffic.requests):
        yield f"Requests with a number of samples of their own, which --n does not change: {own:,}."
    yield from plan.cache.notes
    if context := plan.cache.context:
        long = sum(r.prompt_length + max(r.output_lengths) > context for r in traffic.requests)
        if long:
            yield f"Requests past the model's context of {context:,} tokens, yet counted: {long:,}."


def _samples(plan: Plan, settings: ReplaySettings) -> str:
    own = all(request.n is not None for request in plan.traffic.requests)
    return "the trace's own n" if own else f"n = {settings.n}"


def _hits(plan: Plan, metrics: ReplayMetrics) -> str:
    return f"{metrics.prefix_hit_tokens / plan.prompt_tokens:.1%}"


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f}" if size >= GIB / 10 or not size else f"{size / GIB:.2g}"


def _size(size: int) -> str:
    return f"{_gib(size)} GiB"


def duration(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms < 10_000 else f"{ms / 1000:,.1f} s"
