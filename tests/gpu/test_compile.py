import json
import os
import subprocess
import sys
from pathlib import Path

from snippets import ROOT, commands

# Each case, with the kernels that it has beyond the usual.
CASES = {
    "90:bfloat16:128": set(),
    "80:float16:256:gemma2": set(),
    "90:bfloat16:512:gemma4_text": set(),
    "90:bfloat16:64:gpt_oss": {"by_expert"},
    "90:bfloat16:256:qwen3_5_moe_text": {"by_expert", "convolve", "delta_rule"},
}
KERNELS = {"write", "attend", "merge", "norm", "rotate", "activate", "sample"}


def test_the_kernels_compile_for_sm_80_and_sm_90():
    # Triton keys its cache by the source, so only kernels that have changed compile again.
    environment = {**os.environ, "TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    environment.pop("TRITON_INTERPRET", None)
    script = Path(__file__).with_name("compile_kernels.py")
    assert {words[2] for words in commands(f"python tests/gpu/{script.name}")} <= set(CASES)
    done = subprocess.run(
        [sys.executable, script, *CASES], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for case, more in CASES.items():
        own = [kernel for kernel in kernels if kernel["case"] == case]
        assert {k["name"] for k in own} == KERNELS | more
        assert all(k["tensor_cores"] == (k["name"] in ("attend", "by_expert")) for k in own)
        assert all(kernel["cubin"] and kernel["shared"] <= 99 << 10 for kernel in own)
