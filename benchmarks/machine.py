"""This machine's rate for a large matrix product, and its read bandwidth."""

import json
import time
from functools import partial

import numpy as np
import torch
from workloads import best_time

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads

SETTLING_SECONDS = 4


def has_bf16() -> bool:
    return "avx512-bf16" in instruction_sets()


def measure() -> dict[str, float]:
    """FLOP and bytes a second: the best that PyTorch's and NumPy's libraries reach."""
    rates = _measure()
    # Their threads go on spinning, and a virtual machine hands freed memory back to its host.
    time.sleep(SETTLING_SECONDS)
    return rates


def _measure() -> dict[str, float]:
    torch.set_num_threads(default_threads())
    size = 2048
    square = torch.randn(size, size)
    products = [partial(torch.mm, square, square), partial(np.dot, square.numpy(), square.numpy())]
    products.append(partial(torch.nn.functional.linear, square.to_mkldnn(), square.to_mkldnn()))
    if has_bf16():
        products.append(partial(torch.mm, square.bfloat16(), square.bfloat16()))
    large = np.ones((1 << 16, 1 << 12), np.float32)  # NumPy asks for huge pages.
    tensor = torch.from_numpy(large)
    reads = [tensor.sum, partial(torch.mv, tensor, tensor[0]), partial(np.dot, large, large[0])]
    return {
        "flops": 2 * size**3 / min(best_time(product, 8) for product in products),
        "bytes": large.nbytes / min(map(best_time, reads)),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
