"""This machine's rate of products, and its read bandwidth."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from workloads import best_time

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads

SETTLING_SECONDS = 4
# Each library reads its own as it loads.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
_AVX512 = ["-mavx512f", "-mavx512bw"]
TILE_FLAGS = {
    "avx2": ["-mavx2"],
    "avx512": _AVX512,
    "avx512-vnni": [*_AVX512, "-mavx512vnni"],
    "avx512-bf16": [*_AVX512, "-mavx512vnni", "-mavx512bf16"],
}


def has_bf16() -> bool:
    return "avx512-bf16" in instruction_sets() and not held_to_avx2()


def held_to_avx2() -> bool:
    """By `KVFORK_ISA`, on a processor that has more."""
    return instruction_sets()[0] == "avx2" and "avx512" in instruction_sets()


def measure(bits: int = 16) -> dict[str, float]:
    """Operations and bytes a second. On x86, in the arithmetic that weights of `bits` run in."""
    environment = os.environ | (AVX2_ONLY if held_to_avx2() else {})
    rates = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    time.sleep(SETTLING_SECONDS)  # A virtual machine hands freed memory back to its host.
    if flags := TILE_FLAGS.get(instruction_sets()[0]):
        rates["flops"] = _tile_rates(flags)[bits]
    return rates


def best(measured: list[dict[str, float]]) -> dict[str, float]:
    """A machine's speed drifts, so one measurement is no limit."""
    return {name: max(one[name] for one in measured) for name in measured[0]}


def _tile_rates(flags: list[str]) -> dict[int, float]:
    """Operations a second of register tiles, by the bits of a weight: see tiles.cpp."""
    with TemporaryDirectory() as folder:
        program, source = Path(folder, "tiles"), Path(__file__).with_name("tiles.cpp")
        subprocess.run(["c++", "-O3", *flags, source, "-o", program], check=True)
        rates = [float(one) * default_threads() for one in subprocess.check_output(program).split()]
    return dict(zip((16, 8, 4), rates, strict=True))


def _measure() -> dict[str, float]:
    torch.set_num_threads(default_threads())
    size, by_tiles = 2048, instruction_sets()[0] in TILE_FLAGS
    square = torch.randn(size, size)
    products = [partial(torch.mm, square, square), partial(np.dot, square.numpy(), square.numpy())]
    products.append(partial(torch.nn.functional.linear, square.to_mkldnn(), square.to_mkldnn()))
    large = np.ones((1 << 16, 1 << 12), np.float32)  # NumPy asks for huge pages.
    tensor = torch.from_numpy(large)
    reads = [tensor.sum, partial(torch.mv, tensor, tensor[0]), partial(np.dot, large, large[0])]
    return {
        "flops": 0 if by_tiles else 2 * size**3 / min(best_time(one, 8) for one in products),
        # Other tenants share the memory, so its best is seen only now and then.
        "bytes": large.nbytes / min(best_time(one, 1) for one in reads * 25),
    }


if __name__ == "__main__":
    print(json.dumps(_measure()))
