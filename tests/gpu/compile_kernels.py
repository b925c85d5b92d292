"""Compiles the kernels for GPUs that are not here, and prints what each takes, as JSON lines.

Usage: python compile_kernels.py CAPABILITY:DTYPE:HEAD_SIZE[:capped] ...

A stand-in for the driver names the target, and the launches of a real forward pass only compile,
so the kernels are specialised just as they would be on a GPU.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from kvfork.backends.base import AttentionParams
from kvfork.backends.batch import Batch
from kvfork.backends.layout import CacheShape
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.decoder import TritonDecoder
from kvfork.models.families import spec_of
from kvfork.sampling.draw import Draw


def compile_for(case):
    capability, dtype, size, *capped = case.split(":")
    capability, size, kernels = int(capability), int(size), {}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Compiled kernels are kept by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def launcher(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel

        return launch

    triton.JITFunction.__getitem__ = launcher
    backend = TritonBackend(
        CacheShape(1, 2, size, 8, 16, getattr(torch, dtype)), torch.device("cpu")
    )
    batch = Batch(np.zeros(10, np.int32), np.int32([(0, 9, 1), (0, 1, 1)]), np.int32([0, 1]))
    if capped:
        attend = backend.attend
        backend.attend = lambda *arguments: attend(
            *arguments[:-1], AttentionParams(0.1, 4096, 50.0)
        )
    config = AutoConfig.for_model(
        "qwen3" if capped else "llama", num_hidden_layers=1, hidden_size=512, intermediate_size=64,
        num_attention_heads=8, num_key_value_heads=2, head_dim=size, vocab_size=8,
    )  # fmt: skip
    spec = spec_of(config)
    model = TritonDecoder(spec, backend)
    model.load((name, torch.zeros(shape)) for name, shape in spec.shapes().items())
    model.forward(batch)
    backend.launch(torch.zeros(1, 128_256, dtype=backend.shape.dtype), [Draw(0)])
    for kernel in kernels.values():
        facts = {
            "case": case,
            "name": kernel.name,
            "cubin": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"].split(".file")[0],
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    for case in sys.argv[1:]:
        compile_for(case)
