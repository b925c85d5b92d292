import psutil
import pytest
import torch
from attention_cases import shape_of
from tiny import save_tiny

from kvfork.backends.cpu.backend import NativeBackend
from kvfork.backends.cpu.platform import NativePlatform
from kvfork.loader import LoadOptions, load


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


@pytest.mark.parametrize("kind", ["llama", "gemma"])  # The second runs in the adapter.
def test_kv_memory_holds_for_heads_that_the_kernels_pad(tmp_path, backend, kind):
    options = LoadOptions("auto", "cpu", backend, None, 16, 1 << 20, None)
    loaded = load(save_tiny(tmp_path, kind, head_dim=18), options)
    stored = 32 if backend == "native" else 18
    assert loaded.num_blocks == (1 << 20) // (2 * 2 * 2 * stored * 16 * 4)


def test_a_block_that_fits_only_unpadded_is_refused(make_llm):
    with pytest.raises(ValueError, match="one block takes 8,192"):
        make_llm(num_blocks=None, kv_memory=8191)
