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
CASES = [f"{capability}:bfloat16:qwen3_5_moe_text" for capability in (80, 100, 89, 90)]
CASES += ["90:bfloat16:rarer", "90:bfloat16:llama"]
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
    assert named - {"all"} <= {*CASES, INT8}


@pytest.mark.parametrize("cases", [[*CASES[:2], INT8], CASES[2:]], ids=" ".join)
def test_the_kernels_compile_with_no_fault(cases):
    kernels = compiled_with_no_fault("compile_kernels.py", cases)
    for case in cases[:2]:
        assert {kernel["name"] for kernel in kernels if kernel["case"] == case} == KERNELS
    of_int8 = {kernel["name"] for kernel in kernels if kernel["case"] == INT8}
    assert of_int8 == ({"rotate", "attend"} if INT8 in cases else set())
    others = {"shrink", "norm_jointly", "scale_heads", "score"} if CASES[-1] in cases else set()
    assert {kernel["name"] for kernel in kernels} - KERNELS == others


def test_packed_products_compile_with_no_fault():
    names = {kernel["name"] for kernel in compiled_with_no_fault("compile_packed.py", PACKED)}
    assert names == {"multiply_packed", "add_stretches", "reorder", "to_fp8"}
