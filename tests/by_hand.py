"""Steps and sampling with no engine, for the tests of backends."""

import numpy as np
from tables import runs_of

from kvfork.backends.batch import Batch, Step
from kvfork.backends.runner import Runner
from kvfork.engine.slots import Slots


def batch_from(tokens, chunks, tables, segments=None, addresses=None):
    segments = None if segments is None else np.int32(segments)
    return Batch(np.int32(tokens), np.int32(chunks), runs_of(tables, addresses), segments)


def sampling_of(metadata, histories=None):
    """A `row` counts from the step's first. `histories` have what each has sampled before."""
    slots, wanted = Slots(), []
    for one, history in zip(metadata, histories or [[]] * len(metadata), strict=True):
        wanted += *slots.transient([one], history), one.row, 0
    return slots.end(wanted)


def run(runner, batch, metadata=(), copies=(), **reads):
    """The tokens, and for each of `reads` its rows."""
    launched = runner.launch(Step(list(copies), batch, sampling_of(metadata), reads))
    rows = {name: [launched.rows[name, row] for row in rows] for name, rows in reads.items()}
    return runner.collect(launched).tokens, rows


def sample(backend, logits, metadata, uniforms=0.0, histories=None):
    """For each: its token, its logprob and the likeliest tokens; and measures, if any asks."""
    runner = Runner(type("Model", (), {"vocab": logits.shape[1]}), backend)
    records = runner.slots.update(sampling_of(metadata, histories))
    records["uniform"] = uniforms
    result = backend.sample(logits.to(backend.device), records, runner.slots)
    tokens, logprobs, tops, measures = runner.collect(runner._send(records, [result], {}, None, []))
    if any(one.measures for one in metadata):
        return list(zip(tokens, logprobs, tops, measures, strict=True))
    return list(zip(tokens, logprobs, [list(top.items()) for top in tops], strict=True))
