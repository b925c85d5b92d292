"""The torch backend's int8 cache. `tests/gpu/test_triton_int8.py` has the Triton backends'."""

from functools import partial

import pytest
import torch
from int8_cases import check_fork, outlier_error

from kvfork.backends.base import AttentionParams
from kvfork.backends.cpu.backend import NativeBackend, instruction_sets
from kvfork.backends.torch.backend import TorchBackend

make = partial(TorchBackend, device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("size", "kv_heads", "block_size", "window"), [(64, 2, 16, None), (7, 1, 3, 9), (80, 3, 1, 30)]
)
def test_attention_is_dense_attention_on_what_the_cache_holds(size, kv_heads, block_size, window):
    params = AttentionParams(size**-0.5, window)
    check_fork(make, size, kv_heads, block_size, torch.float32, params, 1e-5)


def test_an_outlier_costs_no_more_than_on_the_native_backend():
    native = outlier_error(lambda s: NativeBackend(s, instruction_sets()[0], 1), torch.float32)
    assert outlier_error(make, torch.float32) < 1.1 * native < 0.1
