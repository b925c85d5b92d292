import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from snippets import commands

ROOT = Path(__file__).parents[2]
# Only what the script asks of vLLM. Like 0.35, it has no cascade attention.
VLLM = """
from types import SimpleNamespace as SamplingParams
__version__ = "0.0"
class LLM:
    def __init__(self, folder, **options):
        assert "disable_cascade_attn" not in options, "no such argument"
    def generate(self, prompts, params, use_tqdm):
        Record = SamplingParams
        return [Record(outputs=[Record(token_ids=[0] * one.max_tokens)] * one.n) for one in params]
"""


@pytest.mark.grid(0)
def test_the_gpu_script_runs_from_a_plain_copy_of_the_tree(tmp_path):
    """Without `site`, Python finds the dependencies but not this checkout's editable install."""
    for folder in "src", "tests", "benchmarks":
        unbuilt = shutil.ignore_patterns("*.so", "__pycache__", ".*")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=unbuilt)
    [(_, script, *arguments)] = commands("python benchmarks/gpu.py --tiny")
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer/vllm.py").write_text(VLLM)
    peer = f"env PYTHONPATH={tmp_path / 'peer'} {sys.executable} -S"
    done = subprocess.run(
        [sys.executable, "-S", tmp_path / script, *arguments, "--vllm", peer],
        env={"PYTHONPATH": sysconfig.get_path("purelib"), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok: tiny, triton-graphs" in done.stdout
    assert "ok: tiny lfm2, triton-graphs" in done.stdout
    assert "ok: tiny, float32, other requests" in done.stdout
    assert "vLLM, cascade: did not start: AssertionError: no such argument" in done.stdout
    assert "ragged, vLLM, invariant: ran" in done.stdout
    assert "ok: fp8, scored, the same bits" in done.stdout
    assert "ragged, int8: ran" in done.stdout
    assert done.stdout.endswith("All checks passed\n")
    assert "GB/s" not in done.stdout
