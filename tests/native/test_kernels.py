"""Builds and runs kernels.cpp: under the sanitizers, with AVX-512's layouts, and on 64-bit Arm."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvfork.backends.cpu.backend import instruction_sets

HERE = Path(__file__).parent
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
FLAGS = {"plain": [], "avx2": AVX2, "avx512": AVX512, "avx512-bf16": [*AVX512, "-mavx512bf16"]}
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BUILDS = {  # The compiler, its flags, and what runs the program.
    "sanitized": ("c++", [*SANITIZE, *FLAGS[instruction_sets()[0]]], []),
    "avx512-emulated": ("c++", ["-DKVFORK_EMULATE_AVX512", "-DKVFORK_EMULATE_BF16"], []),
    "arm64": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]),
}


def build_and_run(name, folder):
    compiler, flags, runner = BUILDS[name]
    if not all(map(shutil.which, [compiler, *runner])):
        return None
    common = ["-std=c++17", "-O1", "-ffp-contract=off", "-pthread", "-Wno-psabi"]
    paths = [f"-I{HERE.parents[1] / 'csrc'}", HERE / "kernels.cpp", "-o", folder / name]
    subprocess.run([compiler, *common, *flags, *paths], check=True)
    return subprocess.run([*runner, folder / name], capture_output=True, text=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit(build_and_run, name, folder) for name in BUILDS}


@pytest.mark.parametrize("name", BUILDS)
def test_kernels(runs, name):
    run = runs[name].result()
    if run is None:
        pytest.skip(f"needs {' and '.join([BUILDS[name][0], *BUILDS[name][2]])}")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("passed")
