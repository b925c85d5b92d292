"""Compiles packed matrices' products for GPUs that are not here, as `compile_kernels.py` does.

    python compile_packed.py CAPABILITY:DTYPE:PRODUCT[:tiles] ...   the plain tile, or the tuner's
    python compile_packed.py all                                    every product, for each GPU

A product is a format, or a key of `PRODUCTS`. The exit status is 1 on a fault.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from compile_kernels import SHARED_KIB, facts_of
from triton.backends.compiler import GPUTarget

from kvfork.backends.torch.lora import AdaptedRows, LowRanks
from kvfork.backends.torch.packed import Joined, Packed
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import products, tuning
from kvfork.backends.triton.launching import Chip
from kvfork.models.formats import GGUF_FORMATS, OWN_FORMATS, format_of
from kvfork.models.spec import Activation

FP8, GPTQ = "FP8-0-float32", "U4-128-float16-zeros"
FORMATS = [
    *OWN_FORMATS, *GGUF_FORMATS, "NVFP4", FP8, "FP8-128-float32", "FP8W-0-bfloat16", GPTQ,
    "U4-32-bfloat16", "U8-0-float16",
]  # fmt: skip
PRODUCTS = {
    "qkv": {"formats": ["int4", "int5"]},
    "gate_up": {"formats": ["int4"], "gated": True, "outputs": 28_672},
    "fp8_gate_up": {"formats": [FP8], "gated": True, "outputs": 28_672},
    "head": {"formats": ["int8"], "logits": True, "outputs": 32_768},
    "adapted": {"formats": ["int4"], "gated": True, "adapted": True},
    "adapted_int8": {"formats": ["int8"], "gated": True, "adapted": True, "outputs": 28_672},
    "odd_span": {"formats": ["FP8-7-float16"], "inputs": 150},
    "odd_rows": {"formats": ["U8-64-float16-zeros"], "inputs": 131},
    "beside_floats": {"formats": ["FP8-128-float32", None], "adapted": True},
    "experts": {"formats": ["MXFP4"], "gated": True, "experts": 32, "inputs": 2880},
    "ordered_experts": {"formats": [GPTQ] * 2, "gated": True, "experts": 32, "ordered": True},
}


def linear_of(
    dtype, formats, outputs=1024, inputs=4096, experts=0, gated=False, logits=False, ordered=False,
    adapted=False,
):  # fmt: skip
    """Its memory is never touched."""
    size = (*[experts] * bool(experts), outputs, inputs)

    def matrix(name):
        if not name:
            return torch.empty(size, dtype=dtype)
        empty = Packed.empty(format_of(name), size, dtype, torch.device("cpu"))
        return replace(empty, order=torch.empty(*size[:-2], inputs) if ordered else None)

    weight = Joined(tuple(map(matrix, formats))) if formats[1:] else matrix(*formats)
    return Linear(
        weight, torch.empty(weight.shape[:-1], dtype=dtype) if experts else None,
        Activation("silu") if gated else None, logits,
        LowRanks(weight.shape[-2], inputs, {}, 32, torch.zeros(3).long()) if adapted else None,
    )  # fmt: skip


def compiled(case):
    """The chip, and each kernel with its arguments."""
    capability, dtype, name, *every_tile = case.split(":")
    capability, dtype, kernels = int(capability), getattr(torch, dtype), {}
    chip = Chip(f"sm_{capability}", capability, 132, SHARED_KIB[capability] << 10)
    Chip.of = lambda _: chip
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def launcher(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel, dict(zip(function.arg_names, arguments, strict=True))

        return launch

    triton.JITFunction.__getitem__ = launcher
    linear = linear_of(dtype, **PRODUCTS.get(name, {"formats": [name]}))
    shape = products.Shape.of(linear)
    tiles = [shape.plain]
    if every_tile:
        tiles = [one for rows in shape.row_counts for one in tuning.candidates(shape, rows, chip)]
    x, sizes = torch.empty(16, shape.size[-1], dtype=dtype), torch.zeros(32, dtype=torch.int32)
    for tile in dict.fromkeys(tiles):
        if len(shape.size) == 2:
            products.multiply(x, linear, tile, AdaptedRows(sizes))
        else:
            products.by_expert(x, linear, products.Lists(sizes.repeat(32, 1), sizes, 32), tile)
    return chip, kernels.values()


def compile_for(case):
    chip, kernels = compiled(case)
    faulty = False
    for kernel, named in kernels:
        facts = {"case": case, "name": kernel.name, **facts_of(kernel)}
        facts["tile"] = [named[name] for name in named if name.endswith("tile")]
        multiplies = kernel.name == "multiply_packed" and "float32" not in case.split(":")
        faults = {
            "too much shared memory": facts["shared"] > chip.shared_memory,
            "spilled registers": facts["stack"] and ":odd_" not in case,  # As in 16 bits.
            "no tensor cores": multiplies and not facts["product"],
            "no wgmma": multiplies and chip.capability == 90 and facts["product"] != "wgmma",
            "widened by way of shared memory": multiplies and _detours(kernel),
            "no loads ahead": multiplies and "cp.async" not in kernel.asm["ptx"],
        }
        facts["faults"] = [fault for fault, found in faults.items() if found]
        faulty |= bool(facts["faults"])
        print(json.dumps(facts), flush=True)
    return faulty


def _detours(kernel):
    """Whether the weights change their layout once they are widened: see `unpacking.py`."""
    widened = r"convert_layout %weights\S* : tensor<\w+16, #blocked\d*> -> \S+ #(linear|ttg.dot_op)"
    return re.search(widened, kernel.asm["ttgir"])


def every_case():
    for capability in SHARED_KIB:
        for name in [*PRODUCTS, *FORMATS]:
            yield f"{capability}:bfloat16:{name}:tiles"
            yield from (f"{capability}:{dtype}:{name}" for dtype in ("float16", "float32"))


if __name__ == "__main__":
    cases = every_case() if sys.argv[1:] == ["all"] else sys.argv[1:]
    sys.exit(sum(map(compile_for, cases)) > 0)
