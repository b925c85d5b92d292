"""The requests to replay, and when they arrive."""

import random
from dataclasses import dataclass, replace

from kvfork.arguments.checks import integer

MAX_LENGTH = 10 * 2**20  # The longest context that a published model claims.
MAX_SAMPLES = 2**16
MAX_REQUESTS = 10**7  # Of a described workload. A trace may be as long as memory allows.


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_us: int
    prompt_length: int
    output_lengths: tuple[int, ...]  # One for each sample, or one for them all.
    n: int | None = None  # None leaves it to the settings.
    hash_ids: tuple[int | str, ...] = ()

    def samples(self, default_n: int) -> tuple[int, ...]:
        """The output length of each sample."""
        lengths = self.output_lengths
        return lengths if len(lengths) > 1 else lengths * (self.n or default_n)


@dataclass(frozen=True)
class Traffic:
    requests: list[TraceRequest]  # In order of arrival, the first at 0.
    timed: bool = False
    hash_block_size: int = 512  # Prompt tokens that one hash id stands for.
    failed: int = 0  # Rows with a length of 0, which are not among the requests.
    notes: tuple[str, ...] = ()

    @property
    def hashed(self) -> bool:
        return any(request.hash_ids for request in self.requests)


def describe(prompt_length: object, output_length: object, requests: object) -> Traffic:
    """Requests of one shape, each with a prompt of its own."""
    prompt = integer("prompt_length", prompt_length, 1, MAX_LENGTH)
    output = integer("output_length", output_length, 1, MAX_LENGTH)
    return Traffic(
        [TraceRequest(0, prompt, (output,))] * integer("requests", requests, 1, MAX_REQUESTS)
    )


def at_rate(traffic: Traffic, rate: float) -> Traffic:
    """The same requests at a mean of `rate` a second."""
    requests = traffic.requests
    if span := requests[-1].arrival_us:
        times = [float(request.arrival_us) for request in requests]
        how = "in the trace's own pattern, stretched to"
    else:
        times, draw = [0.0], random.Random(0)
        for _ in requests[1:]:
            times.append(times[-1] + draw.expovariate(1))
        how = "at random (Poisson, with a fixed seed), at"
    scale = 1e6 * (len(requests) - 1) / rate / (span or times[-1] or 1)
    moved = [replace(r, arrival_us=round(t * scale)) for r, t in zip(requests, times, strict=True)]
    note = f"Requests arrive {how} a mean of {rate:g} a second."
    return replace(traffic, requests=moved, timed=True, notes=(*traffic.notes, note))
