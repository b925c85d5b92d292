"""Compiles the kernels for GPUs that are not here, and prints what each takes, as JSON lines.

    python compile_kernels.py CAPABILITY:DTYPE:FAMILY ...    `tiles` is a family too: the tuner's
    python compile_kernels.py CAPABILITY:DTYPE:FAMILY:int8   the kernels of an int8 cache alone
    python compile_kernels.py all                            every such case, in some minutes

The family `rarer` has the kernels that few models need, and compiles faster than those models.
A stand-in for the driver names the target, and the launches of real steps only compile, so the
kernels are specialised just as they would be on a GPU. The exit status is 1 on a fault.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvfork.backends.batch import Batch
from kvfork.backends.layout import CacheShape
from kvfork.backends.torch.decoder import TorchDecoder
from kvfork.backends.torch.feed_forward import Experts
from kvfork.backends.torch.lora import AdaptedRows, LowRanks
from kvfork.backends.torch.weights import Linear, Norm, Weights
from kvfork.backends.triton import products, tuning
from kvfork.backends.triton.attention_tiles import choose_tiles
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.launching import Chip
from kvfork.backends.triton.operators import TritonOperators
from kvfork.models.cache import caches_of
from kvfork.models.families import spec_of
from kvfork.models.lora import Factors, adaptable
from kvfork.models.spec import Activation
from kvfork.sampling.metadata import PADDING
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import SharedRuns

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
ADDRESSES = dict.fromkeys([Kind.FULL, Kind.WINDOW], np.arange(200, dtype=np.int32))
FULL, SLIDING = "full_attention", "sliding_attention"
# What gives a family each kind of layer that it has. Its widths are transformers' defaults.
FAMILIES = {
    "llama": {"num_key_value_heads": 8},
    "qwen2": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4},
    "qwen3_moe": {"head_dim": 128},
    "phi3": {},
    "gemma2": {"layer_types": [SLIDING, FULL]},
    "gemma4_text": {
        "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1,
        "attention_k_eq_v": True, "num_global_key_value_heads": 2, "vocab_size_per_layer_input": 16,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": {"num_local_experts": 32},
    "lfm2": {"full_attn_idxs": [1], "conv_bias": True},
    "lfm3": {"layer_types": ["conv", SLIDING]},
    "olmo3": {"layer_types": [SLIDING, FULL]},
    "glm4_moe": {"head_dim": 128, "moe_intermediate_size": 64, "n_group": 8, "topk_group": 4},
    "qwen3_5_moe_text": {"full_attention_interval": 2},
}  # fmt: skip
ADAPTED = ("llama", "phi3")  # These run with a LoRA too.
MULTIPLYING = ("attend", "multiply", "by_expert", "shrink")
CACHING = ("rotate", "attend")
VOCAB = 151_936


def steps(family, dtype, quantised, note):
    """Steps of unlike sizes, which must need no more kernels than the first."""
    spec = spec_of(
        {"model_type": family, "num_hidden_layers": 2, "vocab_size": 16, **FAMILIES[family]}
    )
    shape = CacheShape(caches_of(spec), 8, 16, dtype, quantised)
    backend = TritonBackend(shape, torch.device("cpu"))
    model, slots = TorchDecoder(spec, backend), backend.slot_tables(VOCAB)
    if family in ADAPTED:
        factors = {
            one.weight: Factors(torch.zeros(16, one.inputs), torch.zeros(one.outputs, 16))
            for one in adaptable(spec)
        }
        model.set_adapter(0, factors)
    for rows in 130, 16, 1, 3:
        chunks = np.int32([(0, rows, rows), (1600, 1, 1)][: 1 + (rows > 16)])
        runs = np.int32([(0, 9, 1), (0, 101, 1)][: len(chunks)])
        segments = np.int32([(count, 0, 0) for count in chunks[:, 1]])
        tokens, holders = np.zeros(chunks[:, 1].sum(), np.int32), np.int32(range(len(chunks)))
        batch = Batch(tokens, chunks, SharedRuns(runs, holders, ADDRESSES), segments)
        model.forward(batch)
        if family in ADAPTED:
            model.forward(replace(batch, adapters=holders))
        model.logits(0, rows)
        logits = torch.zeros(1, VOCAB)
        (records := PADDING.copy())["measures"] = 7 * (family == "llama")
        backend.sample(logits, records, slots, logits if family == "llama" else None)
        backend.operators.activate(*[torch.zeros(rows, 256, dtype=dtype)] * 2, Activation("gelu"))
        note(rows)


def tiles(dtype, chip):
    """A product with an activation takes the most registers, and one of logits the most memory."""
    new, silu = partial(torch.empty, dtype=dtype), Activation("silu")
    lists = products.Lists(*[torch.zeros((32, 16), dtype=torch.int32)] * 2, 16)
    for linear in (
        Linear(new(512, 512), None, silu),
        Linear(new(512, 512), None, logits=True),
        Linear(new(32, 512, 512), new(32, 512), silu),
    ):
        shape = products.Shape.of(linear)
        adapted = replace(linear, lora=LowRanks(512, 512, {}, 32, torch.zeros(3).long()))
        for tile in {
            one for rows in shape.row_counts for one in tuning.candidates(shape, rows, chip)
        }:
            if linear.weight.ndim == 2:
                products.multiply(new(16, 512), linear, tile)
                products.multiply(new(16, 512), adapted, tile, AdaptedRows(lists.sizes))
            else:
                products.by_expert(new(16, 512), linear, lists, tile)


def rarer(dtype):
    """The kernels that only LFM3, Olmo 3 and sigmoid routers need, without those of attention."""
    operators, rows = TritonOperators(dtype), torch.empty((16, 6144), dtype=dtype)
    operators.norm_jointly(rows, 4096, Norm(torch.empty(4096), 1e-6), Norm(torch.empty(1024), 1e-6))
    operators.scale_heads(torch.empty((16, 16, 128), dtype=dtype), rows[:, -16:])
    spec = spec_of({"model_type": "glm4_moe", "num_hidden_layers": 2, **FAMILIES["glm4_moe"]})
    experts = Experts(spec.layers[1].experts, Weights(spec, dtype, torch.device("cpu")))
    normed = dict.fromkeys(experts.norms, rows[:, : spec.hidden])
    experts(normed, None, torch.zeros(16, dtype=torch.int32), operators)


def compile_for(case):
    quantised = case.endswith(":int8")
    capability, dtype, family = case.removesuffix(":int8").split(":")
    capability, dtype, kernels, counts = int(capability), getattr(torch, dtype), {}, {}
    chip = Chip(f"sm_{capability}", capability, 132, SHARED_KIB[capability] << 10)
    Chip.of = lambda _: chip
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Compiled kernels are kept by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def launcher(function, grid):
        def launch(*arguments, **options):
            if quantised and function.__name__ not in CACHING:
                return
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            named = dict(zip(function.arg_names, arguments, strict=True))
            kernels[kernel.hash] = kernel, named

        return launch

    triton.JITFunction.__getitem__ = launcher
    if family == "tiles":
        tiles(dtype, chip)
    elif family == "rarer":
        rarer(dtype)
    else:
        steps(family, dtype, quantised, lambda rows: counts.update({rows: len(kernels)}))
    faulty = False
    for index, (kernel, named) in enumerate(kernels.values()):
        facts = {"case": case, "name": kernel.name, **facts_of(kernel)}
        facts["tile"] = [named[name] for name in named if name.endswith("tile")]
        multiplies = kernel.name in MULTIPLYING and dtype.itemsize == 2
        wide = (
            multiplies
            and not named.get("resumes")
            and (kernel.name == "attend" or facts["tile"][0] >= 64)
        )
        resident = 1
        if kernel.name == "attend":
            both = choose_tiles(named["padded"], dtype, chip, quantised)
            resident = both[named["resumes"]].resident
        faults = {
            "too much shared memory": resident * facts["shared"] > chip.shared_memory,
            "spilled registers": facts["stack"],
            "no tensor cores": multiplies and not facts["product"],
            "no wgmma": wide and capability == 90 and facts["product"] != "wgmma",
            # With more than 4 a thread, a tile would mix the inputs of two instructions.
            "products in another order": quantised and "kWidth = 8" in kernel.asm["ttgir"],
            "bytes not fetched ahead": quantised and multiplies and not fetches_bytes(kernel),
            "depends on the batch": counts and index >= min(counts.values()),
        }
        facts["faults"] = [fault for fault, found in faults.items() if found]
        faulty |= bool(facts["faults"])
        print(json.dumps(facts), flush=True)
    return faulty


def facts_of(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    found = re.search(r"\b(wgmma|tcgen05|mma)\.(mma|sync)", kernel.asm["ptx"])
    shared = kernel.metadata.shared
    return {"registers": registers, "stack": stack, "shared": shared, "product": found and found[1]}


def fetches_bytes(kernel):
    return re.search(r"async_copy_global_to_local .*xi8,", kernel.asm["ttgir"])


def every_case():
    for capability, dtype, family in product(
        SHARED_KIB, ("bfloat16", "float32"), [*FAMILIES, "tiles"]
    ):
        if (dtype, family) != ("float32", "tiles"):
            yield f"{capability}:{dtype}:{family}"
        if family != "tiles":
            yield f"{capability}:{dtype}:{family}:int8"


if __name__ == "__main__":
    cases = every_case() if sys.argv[1:] == ["all"] else sys.argv[1:]
    sys.exit(sum(map(compile_for, cases)) > 0)
