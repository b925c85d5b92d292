"""Each kernel compiles for each GPU. `compile_kernels.py all` has other sizes and tiles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from snippets import ROOT, commands

KERNELS = {
    "norm", "rotate", "attend", "multiply", "activate", "route", "by_expert", "add_up", "convolve",
    "keep_inputs", "delta_rule", "gate_heads", "sample",
}  # fmt: skip
# This family has every kernel but those of a LoRA, and the rarer ones.
WHOLE = {one: f"{one}:bfloat16:qwen3_5_moe_text" for one in (80, 89, 90, 100)}
OTHERS = ["90:bfloat16:rarer", "90:bfloat16:llama"]
INT8 = "90:bfloat16:llama:int8"
PACKED = ["90:bfloat16:gate_up", "90:bfloat16:fp8_gate_up", "80:float16:ordered_experts"]


def compiled_with_no_fault(script, cases):
    # Triton keys its cache by the source, so only kernels that have changed compile again.
    environment = {**os.environ, "TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    environment.pop("TRITON_INTERPRET", None)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(script), *cases],
        env=environment, capture_output=True, text=True,
    )  # fmt: skip
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["faults"]] == []
    assert done.returncode == 0, done.stderr
    return kernels


def test_the_docs_name_a_case_that_is_run():
    named = {words[2] for words in commands("python tests/gpu/compile_kernels.py")}
    assert named - {"all"} <= {*WHOLE.values(), *OTHERS, INT8}


@pytest.mark.parametrize("capability", WHOLE)
@pytest.mark.grid("90")
def test_the_kernels_compile_with_no_fault(capability):
    more = [*OTHERS, INT8] if capability == 90 else []
    kernels = compiled_with_no_fault("compile_kernels.py", [WHOLE[capability], *more])
    assert {one["name"] for one in kernels if one["case"] == WHOLE[capability]} == KERNELS
    if more:
        assert {one["name"] for one in kernels if one["case"] == INT8} == {"rotate", "attend"}
        rarer = {"shrink", "norm_jointly", "scale_heads", "score"}
        assert {one["name"] for one in kernels} - KERNELS == rarer


def test_packed_products_compile_with_no_fault():
    names = {kernel["name"] for kernel in compiled_with_no_fault("compile_packed.py", PACKED)}
    assert names == {"multiply_packed", "add_stretches", "reorder", "to_fp8"}
