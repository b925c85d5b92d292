"""The peak memory of loading a model, against the size of its weights. Linux only.

python benchmarks/loading.py [MODEL]

The model is loaded as it is, as a pytorch_model.bin and under a LoRA, each in a new process.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import MODELS


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def measure(model: str, label: str) -> None:
    from kvfork import LLM
    from kvfork.models.families import spec_of_loaded
    from kvfork.weights.sources import open_source

    # Imports and the tokenizer cost the same whatever the weights, so they are left out.
    source = open_source(model)
    tokenizer, spec = source.tokenizer(), spec_of_loaded(source.config)
    if "LoRA" in label:
        import peft  # noqa: F401
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status("VmRSS"), time.perf_counter()
    with LLM(model, tokenizer, dtype="bfloat16", device="cpu", num_blocks=1):
        seconds, peak, held = time.perf_counter() - start, status("VmHWM"), status("VmRSS")
    sizes = 2 * spec.parameters >> 20, held - before, peak - before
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
    parser.add_argument("model", nargs="?", default=MODELS["135M"], help="of a tuned family")
    parser.add_argument("--as-it-is", action="store_true", help="leave out the other forms")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.model, args.measure)
        return
    with tempfile.TemporaryDirectory() as folder:
        others = {} if args.as_it_is else save_others(args.model, Path(folder))
        print("| form | weights, MiB | held | peak | seconds |\n|" + " --- |" * 5, flush=True)
        for label, model in {"as it is": args.model, **others}.items():
            subprocess.run([sys.executable, __file__, model, "--measure", label], check=True)


if __name__ == "__main__":
    main()
