"""Installs each peer in an environment of its own, and converts models for it."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download
from machine import has_bf16, held_to_avx2

HOME = Path(__file__).parent / ".peers"
PACKAGES = {
    "openvino": ["openvino-genai", "optimum-intel[openvino]"],
    # From source, since a generic binary is many times slower. The rest is for its converter.
    "llama.cpp": ["llama-cpp-python", "transformers", "sentencepiece"],
}
AVX2_BUILD = "-DGGML_NATIVE=OFF " + " ".join(
    f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")
)


def prepare(engine: str, model: str) -> tuple[str, str]:
    """The Python that runs `engine`, and the model in the form that it takes."""
    peer = engine.removesuffix("-flash")
    if peer not in PACKAGES:
        return sys.executable, model
    home = HOME / (f"{peer}-avx2" if peer == "llama.cpp" and held_to_avx2() else peer)
    if not (home / "ready").exists():
        _install(peer, home)
    converted = home / "models" / Path(model).name
    if not converted.exists():
        converted.parent.mkdir(exist_ok=True)
        unfinished = converted.with_name("unfinished")
        (_export_openvino if peer == "openvino" else _export_gguf)(home, model, unfinished)
        unfinished.rename(converted)
    return str(home / "bin/python"), str(converted)


def _call(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | variables)


def _install(peer: str, home: Path) -> None:
    pip = home / "bin/pip"
    _call(sys.executable, "-m", "venv", home)
    build = {"CMAKE_ARGS": AVX2_BUILD} if held_to_avx2() else {}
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


def _export_openvino(home: Path, model: str, target: Path) -> None:
    options = ["--weight-format=fp16", "--task=text-generation-with-past"]
    _call(home / "bin/optimum-cli", "export", "openvino", "--model", model, *options, target)


def _export_gguf(home: Path, model: str, target: Path) -> None:
    source = next(home.glob("source/*/vendor/llama.cpp"))
    dtype = "bf16" if has_bf16() else "f16"
    if Path(model).is_dir():
        script = Path(__file__).with_name("gguf_of_shape.py")
        _call(home / "bin/python", script, source, model, dtype, target)
        return
    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    converter = source / "convert_hf_to_gguf.py"
    _call(home / "bin/python", converter, folder, "--outtype", dtype, "--outfile", target)
