"""Reading and writing the cache by records. `decoder_cases.py` moves each family's cache too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_cases import batch_of, shape_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.cpu.backend import NativeBackend, instruction_sets
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch.backend import TorchBackend
from kvfork.models.cache import KeysValues, State
from kvfork.scheduler.kinds import Kind

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]


@pytest.fixture(params=["torch", *instruction_sets()])
def make(request):
    def make(shape):
        if shape.dtype == torch.int8:
            shape = replace(shape, dtype=torch.bfloat16, quantised=True)
        if request.param == "torch":
            return TorchBackend(shape, torch.device("cpu"))
        return NativeBackend(shape, request.param, 2)

    return make


def places(table, tokens, size):
    positions = np.arange(tokens, dtype=np.int32)
    return np.int32(table)[positions // size], positions % size


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [42, 43])
def test_records_give_the_same_bits_at_any_block_size_and_in_any_bits(make, dtype, length):
    rng = np.random.default_rng(0)
    q, k, v = torch.randn(3, length + 1, 2, 24, generator=torch.manual_seed(0))
    records = expected = None
    for size in (16, 5, 32, 1):
        backend, table = make(shape_of(2, 2, 24, 64, size, dtype)), rng.permutation(64)

        def attend(start, stop, backend=backend, table=table, size=size):
            backend.prepare(batch_of([(table, start, stop)], size))
            rows = [x[start:stop] for x in (q, k, v)]
            return torch.stack([backend.attend(i, *rows, AttentionParams(0.2)) for i in (0, 1)])

        noise = rng.choice(np.uint8([255, 127, 3]), (64 * size, backend.record_bytes(Kind.FULL)))
        backend.write(Kind.FULL, *places(range(64), 64 * size, size), noise)
        assert (backend.read(Kind.FULL, *places(range(64), 64 * size, size)) == noise).all()
        attend(length, length + 1)  # Any bits are safe to read.
        addresses, offsets = places(table, length, size)
        if records is None:
            attend(0, length)
            expected = attend(length, length + 1)
        else:
            order = rng.permutation(length)
            backend.write(Kind.FULL, addresses[order], offsets[order], records[order])
            assert torch.equal(attend(length, length + 1), expected)
        records = backend.read(Kind.FULL, addresses, offsets)


def test_a_record_of_a_state_is_every_layer_s(make):
    shape = CacheShape((State(5), KeysValues(1, 16), State(40)), 8, 16, torch.bfloat16)
    backend, addresses = make(shape), np.int32([7, 2])
    assert [backend.record_bytes(kind) for kind in (Kind.STATE, Kind.WINDOW)] == [180, 0]
    records = np.random.default_rng(0).integers(0, 256, (2, 180), np.uint8)
    records.flags.writeable = False  # As a file's are.
    backend.write(Kind.STATE, addresses, addresses * 99, records)
    backend.copy_blocks([(Kind.STATE, 7, 3)])
    assert (backend.read(Kind.STATE, np.int32([3, 2]), addresses) == records).all()
    assert backend.read(Kind.STATE, addresses[:0], addresses[:0]).shape == (0, 180)
    other = make(replace(shape, block_size=3))
    assert [other.record_bytes(kind) for kind in Kind] == [*map(backend.record_bytes, Kind)]


def test_places_and_sizes_are_checked(make):
    backend, one = make(shape_of(1, 1, 16, 4, 16, torch.float32)), np.int32([1])
    record = backend.read(Kind.FULL, one, one)
    for kind, addresses, offsets, message in [
        (Kind.FULL, one * 4, one, "address"),
        (Kind.FULL, -one, one, "address"),
        (Kind.WINDOW, one * 0, one, "address"),
        (Kind.FULL, one, one * 16, "offset"),
        (Kind.FULL, one, -one, "offset"),
        (Kind.FULL, one, one[:0], "do not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.read(kind, addresses, offsets)
        with pytest.raises(ValueError, match=message):
            backend.write(kind, addresses, offsets, record)
    for bad in (record[:, 1:], record[:0], record[0], record.astype(np.int16)):
        with pytest.raises(ValueError, match="do not match"):
            backend.write(Kind.FULL, one, one, bad)
