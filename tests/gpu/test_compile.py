import json
import os
import subprocess
import sys
from pathlib import Path

CASES = ["90:bfloat16:128", "80:float16:256:capped"]
KERNELS = {"write", "attend", "merge", "norm", "rotate", "activate", "draw"}


def test_the_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    environment.pop("TRITON_INTERPRET", None)
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run(
        [sys.executable, script, *CASES], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for case in CASES:
        own = [kernel for kernel in kernels if kernel["case"] == case]
        assert {k["name"] for k in own} == KERNELS
        assert [k["name"] for k in own if k["tensor_cores"]] == ["attend", "attend"]
        assert all(kernel["cubin"] and kernel["shared"] <= 99 << 10 for kernel in own)
