"""The peak memory of loading a model, against the size of its weights. Linux only.

The model is loaded as it is, quantised, as a pytorch_model.bin and under a LoRA, each in a new
process. A GGUF file is loaded as it is.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
from workloads import MODELS

from kvfork.loading.gguf.paths import is_gguf
from kvfork.loading.weights.repository import Repository
from kvfork.models.quantization import QUANTIZATIONS


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def measure(model: str, label: str, backend: str) -> None:
    from kvfork import LLM
    from kvfork.loading.sources import open_source
    from kvfork.loading.sources.checkpoint import quantisation_of

    # Imports and the tokenizer cost the same whatever the weights, so they are left out.
    source = open_source(model)
    tokenizer = source.tokenizer()
    quantization = label if label in QUANTIZATIONS else None
    if "LoRA" in label:
        import peft  # noqa: F401
    if quantisation_of(source.config):
        import compressed_tensors  # noqa: F401
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status("VmRSS"), time.perf_counter()
    options = {"quantization": quantization, "backend": backend, "num_blocks": 1}
    with LLM(model, tokenizer, dtype="bfloat16", device="cpu", **options):
        seconds, peak, held = time.perf_counter() - start, status("VmHWM"), status("VmRSS")
    files = [Path(model)] if is_gguf(model) else Repository(model).folder.glob("*model*.[sb]*")
    sizes = sum(file.stat().st_size for file in files) >> 20, held - before, peak - before
    print(f"| {label} | {' | '.join(f'{size:,}' for size in sizes)} | {seconds:.1f} |")


def save_others(name: str, folder: Path) -> dict[str, Path]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name)
    model.config.save_pretrained(folder / "bin")
    torch.save(model.state_dict(), folder / "bin" / "pytorch_model.bin")
    get_peft_model(model, LoraConfig(target_modules="all-linear")).save_pretrained(folder / "lora")
    return {"pytorch_model.bin": folder / "bin", "with a LoRA": folder / "lora"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODELS["135M"], help="of a native family")
    parser.add_argument("--no-copies", action="store_true", help="leave out the .bin and the LoRA")
    parser.add_argument("--kinds", nargs="+", default=[], help="of file, as Q4_K_M or awq")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.model, args.measure, args.backend)
        return
    with tempfile.TemporaryDirectory() as folder:
        forms = {"as it is": args.model}
        if not is_gguf(args.model):
            forms |= dict.fromkeys(QUANTIZATIONS, args.model)
            forms |= {} if args.no_copies else save_others(args.model, Path(folder))
        forms |= {kind: peers.prepare(f"kvfork:{kind}", args.model)[1] for kind in args.kinds}
        print("| form | files, MiB | held | peak | seconds |\n|" + " --- |" * 5, flush=True)
        for label, model in forms.items():
            options = "--measure", label, "--backend", args.backend
            subprocess.run([sys.executable, __file__, model, *options], check=True)


if __name__ == "__main__":
    main()
