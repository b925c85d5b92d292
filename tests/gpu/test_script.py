import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from snippets import commands

ROOT = Path(__file__).parents[2]


def test_the_gpu_script_runs_from_a_plain_copy_of_the_tree(tmp_path):
    """Without `site`, Python finds the dependencies but not this checkout's editable install."""
    for folder in "src", "tests", "benchmarks":
        unbuilt = shutil.ignore_patterns("*.so", "__pycache__", ".*")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=unbuilt)
    [(_, script, *arguments)] = commands("python benchmarks/gpu.py --tiny")
    done = subprocess.run(
        [sys.executable, "-S", tmp_path / script, *arguments],
        env={"PYTHONPATH": sysconfig.get_path("purelib"), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok: tiny, triton-graphs" in done.stdout
    assert "ok: tiny lfm2, triton-graphs" in done.stdout
    assert done.stdout.endswith("All checks passed\n")
    assert "GB/s" not in done.stdout
