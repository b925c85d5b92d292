"""Installs each peer in an environment of its own, and converts models for it."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from machine import AVX2_ONLY, has_bf16, held_to_avx2
from quantised_checkpoints import KINDS, save_quantised

from kvfork.loading.weights.repository import Repository

HOME = Path(__file__).parent / ".peers"
PACKAGES = {
    "openvino": ["openvino-genai", "optimum-intel[openvino]"],
    # From source, since a generic binary is many times slower. The rest is for its converter.
    "llama.cpp": ["llama-cpp-python", "transformers", "sentencepiece"],
}
AVX2_BUILD = "-DGGML_NATIVE=OFF " + " ".join(
    f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")
)
QUANTISE = """
import ctypes, sys, llama_cpp
kind, source, target = sys.argv[1:]
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)))
"""


def prepare(engine: str, model: str) -> tuple[str, str]:
    """The Python that runs `engine`, and the model in the form that it takes.

    An engine may end in a precision: `:int8` or `:int4` for its own, or a GGUF type as `:Q4_K_M`.
    kvfork's may also be one of the tests' `KINDS` of checkpoint, as `:awq`.
    """
    name, _, precision = engine.partition(":")
    peer = name.removesuffix("-flash")
    if peer == "openvino":
        home = _installed(peer)
        export = partial(_export_openvino, home, model, precision or "fp16")
        return str(home / "bin/python"), _converted(home, model, precision, export)
    if precision in KINDS:
        export = partial(_export_checkpoint, model, precision)
        return sys.executable, _converted(HOME / "checkpoints", model, precision, export)
    if peer not in ("llama.cpp", "ik_llama.cpp") and not precision.isupper():
        return sys.executable, model
    home = _installed("llama.cpp")
    file = _converted(home, model, "", partial(_export_gguf, home, model))
    if precision:
        quantise = partial(_call, home / "bin/python", "-c", QUANTISE, precision, file)
        file = _converted(home, model, f"{precision}.gguf", quantise)
    return str(home / "bin/python") if peer == "llama.cpp" else sys.executable, file


def lookup_program() -> Path:
    """llama.cpp's own program for n-gram lookup, linked to the libraries that pip built."""
    home = _installed("llama.cpp")
    if not (program := home / "bin/llama-lookup").exists():
        source = next(home.glob("source/*/vendor/llama.cpp"))
        folder = next(home.glob("lib/*/site-packages/lib*/libllama-common.*")).parent
        headers = [f"-I{source / name}" for name in ("common", "include", "ggml/include", "vendor")]
        libraries = [f"-l{name}" for name in ("llama-common", "llama", "ggml", "ggml-base")]
        linking = f"-L{folder}", f"-Wl,--disable-new-dtags,-rpath,{folder}", *libraries
        main = source / "examples/lookup/lookup.cpp"
        _call("c++", "-O2", "-std=c++17", *headers, main, "-o", program, *linking)
    return program


def environment() -> dict[str, str]:
    """For an engine's process."""
    return os.environ | (AVX2_ONLY if held_to_avx2() else {})


def _installed(peer: str) -> Path:
    home = HOME / (f"{peer}-avx2" if peer == "llama.cpp" and held_to_avx2() else peer)
    if not (home / "ready").exists():
        _install(peer, home)
    return home


def _converted(home: Path, model: str, ending: str, write: Callable[[Path], None]) -> str:
    converted = home / "models" / "-".join(filter(None, [Path(model).name, ending]))
    if not converted.exists():
        converted.parent.mkdir(parents=True, exist_ok=True)
        unfinished = converted.with_name("unfinished")
        write(unfinished)
        unfinished.rename(converted)
    return str(converted)


def _call(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | variables)


def _install(peer: str, home: Path) -> None:
    pip = home / "bin/pip"
    _call(sys.executable, "-m", "venv", home)
    build = {"CMAKE_ARGS": "-DLLAVA_BUILD=OFF " + AVX2_BUILD * held_to_avx2()}
    # pip would take a wheel that it once built with other flags for the same.
    _call(pip, "install", "--quiet", "--no-cache-dir", "torch==2.13.0", *PACKAGES[peer], **build)
    if peer == "openvino":
        _call(pip, "uninstall", "--yes", "torchvision")  # It comes along, built for another torch.
        _call(home / "bin/opt_in_out", "--opt_out")  # Of telemetry.
    else:
        source = home / "source"
        _call(pip, "download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python",
              "--dest", source, "llama-cpp-python")  # fmt: skip
        with tarfile.open(next(source.glob("*.tar.gz"))) as archive:
            archive.extractall(source, filter="data")
    (home / "ready").touch()


def _export_openvino(home: Path, model: str, precision: str, target: Path) -> None:
    options = [f"--weight-format={precision}", "--task=text-generation-with-past"]
    _call(home / "bin/optimum-cli", "export", "openvino", "--model", model, *options, target)


def _export_checkpoint(model: str, kind: str, target: Path) -> None:
    """Rounded to the nearest, with no calibration. That changes no speed."""
    repository = Repository(model)
    repository.fetch("*.json", "*.txt", "*.safetensors")
    shutil.rmtree(target, ignore_errors=True)
    save_quantised(repository.folder, target, kind)


def _export_gguf(home: Path, model: str, target: Path) -> None:
    source = next(home.glob("source/*/vendor/llama.cpp"))
    dtype = "bf16" if has_bf16() else "f16"
    if Path(model).is_dir():
        script = Path(__file__).with_name("gguf_of_shape.py")
        _call(home / "bin/python", script, source, model, dtype, target)
        return
    repository = Repository(model)
    repository.fetch("*.json", "*.txt", "*.safetensors")
    converter, folder = source / "convert_hf_to_gguf.py", repository.folder
    _call(home / "bin/python", converter, folder, "--outtype", dtype, "--outfile", target)
