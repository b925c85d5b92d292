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

from workloads import MODELS

from kvfork.loading.gguf.paths import is_gguf
from kvfork.models.quantization import QUANTIZATIONS
from kvfork.planner.weights import weights_of_spec


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def measure(model: str, label: str) -> None:
    from kvfork import LLM
    from kvfork.loading.sources import open_source
    from kvfork.models.families import spec_of_loaded

    # Imports and the tokenizer cost the same whatever the weights, so they are left out.
    source = open_source(model)
    tokenizer, spec = source.tokenizer(), source.spec or spec_of_loaded(source.config)
    quantization = label if label in QUANTIZATIONS else None
    if "LoRA" in label:
        import peft  # noqa: F401
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status("VmRSS"), time.perf_counter()
    with LLM(
        model, tokenizer, dtype="bfloat16", device="cpu", num_blocks=1, quantization=quantization
    ):
        seconds, peak, held = time.perf_counter() - start, status("VmHWM"), status("VmRSS")
    sizes = weights_of_spec(spec, "bfloat16", quantization) >> 20, held - before, peak - before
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
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.model, args.measure)
        return
    with tempfile.TemporaryDirectory() as folder:
        forms = {"as it is": args.model}
        if not is_gguf(args.model):
            forms |= dict.fromkeys(QUANTIZATIONS, args.model)
            forms |= {} if args.no_copies else save_others(args.model, Path(folder))
        print("| form | weights, MiB | held | peak | seconds |\n|" + " --- |" * 5, flush=True)
        for label, model in forms.items():
            subprocess.run([sys.executable, __file__, model, "--measure", label], check=True)


if __name__ == "__main__":
    main()
