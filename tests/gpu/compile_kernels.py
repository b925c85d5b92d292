"""Compiles the kernels for GPUs that are not here, and prints what each takes, as JSON lines.

Usage: python compile_kernels.py CAPABILITY:DTYPE:HEAD_SIZE[:FAMILY] ...

A stand-in for the driver names the target, and the launches of a real forward pass only compile,
so the kernels are specialised just as they would be on a GPU.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvfork.backends.batch import Batch
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton.backend import TritonBackend
from kvfork.models.cache import caches_of
from kvfork.models.families import spec_of
from kvfork.sampling.metadata import PADDING
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import SharedRuns

ADDRESSES = dict.fromkeys([Kind.FULL, Kind.WINDOW], np.int32([0, 1, 2]))
SIZES = {
    "num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 64, "vocab_size": 8,
    "num_attention_heads": 8, "num_key_value_heads": 2, "moe_intermediate_size": 256,
}  # fmt: skip
# What gives a family each kind of layer that it has. Its other settings are its defaults.
SETTINGS = {
    "gemma4_text": {"attention_k_eq_v": True, "num_hidden_layers": 2, "num_kv_shared_layers": 1,
                    "layer_types": ["full_attention"] * 2, "vocab_size_per_layer_input": 8},
    "gpt_oss": {"intermediate_size": 288, "num_local_experts": 4},
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1], "conv_bias": True},
    "qwen3_5_moe_text": {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 16},
}  # fmt: skip


def compile_for(case):
    capability, dtype, size, family, *_ = [*case.split(":"), "llama"]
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
    heads = {"head_dim": size, "global_head_dim": size}
    spec = spec_of({"model_type": family, **SIZES, **heads, **SETTINGS.get(family, {})})
    shape = CacheShape(caches_of(spec), 8, 16, getattr(torch, dtype))
    backend = TritonBackend(shape, torch.device("cpu"))
    model = TorchDecoder(spec, backend)
    # On a CPU, 16-bit products come out in float32, which would be another specialisation.
    Linear.__call__ = lambda self, x: x.new_zeros((len(x), len(self.weight)), dtype=shape.dtype)
    rows = 20
    for outputs in rows, 1:  # Many rows for each expert, then few.
        chunks, segments = [(0, rows, outputs), (0, 1, 1)], [(rows, 0, 0), (1, 1, 1)]
        runs = SharedRuns(np.int32([(0, 2, 1), (0, 1, 1)]), np.int32([0, 1]), ADDRESSES)
        model.forward(
            Batch(np.zeros(rows + 1, np.int32), np.int32(chunks), runs, np.int32(segments))
        )
    logits, slots = torch.zeros(1, 128_256, dtype=backend.shape.dtype), backend.slot_tables(128_256)
    for processed in (None, logits.float())[: 1 + (family == "lfm2")]:
        backend.sample(logits, PADDING, slots, processed)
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
