"""Builds and runs kernels.cpp: under the sanitizers, with AVX-512's layouts, and on 64-bit Arm."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from kvfork.backends.cpu.backend import instruction_sets

HERE = Path(__file__).parent
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
DOTPROD = ["-march=armv8.2-a+dotprod"]
FLAGS = {
    "plain": [],
    "dotprod": DOTPROD,
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512-vnni": [*AVX512, "-mavx512vnni"],
    "avx512-bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}
SANITIZE = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BEST = instruction_sets()[0]
BUILDS = {  # The compiler, its flags, and what runs the program.
    BEST: ("c++", [*SANITIZE, *FLAGS[BEST]], []),
    "arm64": ("aarch64-linux-gnu-g++", ["-static", *DOTPROD], ["qemu-aarch64"]),
}
if BEST != "avx512-bf16":
    # At -O1, GCC spends minutes on splitting these vectors to fit SSE's registers.
    EMULATE = ["-Og", "-DKVFORK_EMULATE_AVX512", "-DKVFORK_EMULATE_BF16"]
    BUILDS["avx512-emulated"] = ("c++", EMULATE, [])
if "avx2" in instruction_sets()[1:]:  # It sums integers its own way.
    BUILDS["avx2"] = ("c++", [*SANITIZE, *AVX2, "-DONLY_INTEGERS"], [])


def build_and_run(name, folder, emulate):
    compiler, flags, runner = BUILDS[name]
    if not shutil.which(compiler):
        return None
    common = ["-std=c++17", "-O1", "-ffp-contract=off", "-pthread", "-Wno-psabi"]
    paths = [f"-I{HERE.parents[1] / 'csrc'}", HERE / "kernels.cpp", "-o", folder / name]
    if runner and not emulate:  # Building and emulating it take a minute.
        subprocess.run([compiler, *common, *flags, *paths[:2], "-fsyntax-only"], check=True)
        return None
    subprocess.run([compiler, *common, *flags, *paths], check=True)
    return subprocess.run([*runner, folder / name], capture_output=True, text=True)


def test_kernels(tmp_path, pytestconfig):
    emulate = pytestconfig.option.all_cases and shutil.which("qemu-aarch64")
    each = partial(build_and_run, folder=tmp_path, emulate=emulate)
    with ThreadPoolExecutor(2) as pool:
        runs = dict(zip(BUILDS, pool.map(each, BUILDS), strict=True))
    for name, run in runs.items():
        assert not run or run.stdout.startswith("passed"), name + run.stdout + run.stderr
        assert not run or run.returncode == 0, name + run.stderr
    # Integer products give the same bits wherever there is a fused multiply-add.
    fused = [run for name, run in runs.items() if run and name not in ("plain", "avx512-emulated")]
    assert len({run.stdout for run in fused}) <= 1
    if not shutil.which(BUILDS["arm64"][0]) or (pytestconfig.option.all_cases and not emulate):
        pytest.skip("the others passed, but Arm's needs aarch64-linux-gnu-g++ and qemu")
