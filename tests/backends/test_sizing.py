import psutil
import pytest
import torch
from attention_cases import shape_of
from tiny import reference, save_tiny

from kvfork.backends.cpu.backend import NativeBackend
from kvfork.backends.cpu.platform import NativePlatform
from kvfork.backends.sizing import default_memory, step_limits
from kvfork.loading import loader
from kvfork.loading.loader import LoadOptions, load


@pytest.mark.parametrize("head_size", [6, 16, 40, 100])
@pytest.mark.parametrize("block_size", [5, 16])
def test_a_native_block_takes_what_its_platform_says(isa, head_size, block_size):
    """By the address space that the kernels reserve, in a pool that dwarfs all else."""
    shape = shape_of(4, 2, head_size, 1 << 17, block_size, torch.float16)
    backend, process = NativeBackend(shape, isa, 1), psutil.Process()
    held = process.memory_info().vms
    del backend
    taken = held - process.memory_info().vms
    assert taken == pytest.approx(NativePlatform(isa).layout(shape).size, 0.02)


@pytest.mark.parametrize(
    "kind", ["llama", "gemma"]
)  # The second runs in the transformers fallback.
def test_kv_memory_holds_for_heads_that_the_kernels_pad(tmp_path, backend, kind):
    options = LoadOptions("auto", "cpu", backend, None, 16, 1 << 20, None)
    loaded = load(save_tiny(tmp_path, kind, head_dim=18), options)
    stored = 32 if backend == "native" else 18
    assert loaded.engine.scheduler.num_blocks == (1 << 20) // (2 * 2 * 2 * stored * 16 * 4)


@pytest.mark.parametrize(
    ("device", "given", "limits"),
    [
        ("cpu", (None, None), (512, 256)),
        ("cuda", (None, None), (2048, 1024)),
        ("cpu", (7, None), (7, 7)),
        ("cpu", (4096, None), (4096, 2048)),
        ("cuda", (None, 4096), (8192, 4096)),
        ("cuda", (100, 3), (100, 3)),
    ],
)
def test_a_steps_limits_follow_the_device_and_each_other(device, given, limits):
    assert step_limits(torch.device(device), *given) == limits


def test_a_gpu_of_its_own_is_mostly_filled_and_a_trainers_is_not(monkeypatch, tiny_model):
    free, step = 64 << 30, (2048, 1024)
    assert 0.78 < default_memory(free, True, 150_000, step) / free < 0.87
    assert default_memory(free, False, 150_000, step) == free // 4
    assert default_memory(1 << 30, True, 150_000, step) == 1 << 28
    owned = []
    monkeypatch.setattr(
        loader, "_size_pool", lambda block, _, o, *__: owned.append(o.owns_model) or block
    )
    for model in tiny_model, reference(tiny_model):
        load(model, LoadOptions())
    assert owned == [True, False]


def test_a_block_that_fits_only_unpadded_is_refused(make_llm):
    with pytest.raises(ValueError, match="one block takes 8,192"):
        make_llm(num_blocks=None, kv_memory=8191)
