"""A few packed products compile. `compile_packed.py all` has each format, tile and GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from snippets import ROOT

CASES = ["90:bfloat16:gate_up", "90:bfloat16:fp8_gate_up", "80:float16:ordered_experts"]


def test_packed_products_compile_with_no_fault():
    environment = {**os.environ, "TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    environment.pop("TRITON_INTERPRET", None)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_packed.py"), *CASES],
        env=environment, capture_output=True, text=True,
    )  # fmt: skip
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["faults"]] == []
    assert done.returncode == 0, done.stderr
    names = {kernel["name"] for kernel in kernels}
    assert names == {"multiply_packed", "add_stretches", "reorder", "to_fp8"}
