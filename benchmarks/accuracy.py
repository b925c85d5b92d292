"""Mean KL divergence from float32 on real text, for each engine and precision.

An engine is kvfork, llama.cpp or openvino, perhaps with a precision as in kvfork:int4 or
llama.cpp:Q4_K_M. For a file it also gives the divergence from the file's own weights.
kvfork-kv8 has its cache in int8, kvfork-torch has the quantisers of the GPU backends, and bfloat16
is transformers in that dtype.
"""

import argparse
import hashlib
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import peers
import torch
from transformers import AutoTokenizer
from workloads import MODELS

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.machine import default_threads

HERE = Path(__file__).parent
DEFAULT = [
    "kvfork", "kvfork-kv8", "kvfork:int8", "kvfork:Q8_0", "llama.cpp:Q8_0", "openvino:int8",
    "kvfork:int4", "kvfork:Q4_K_M", "llama.cpp:Q4_K_M", "openvino:int4",
]  # fmt: skip
# Of Python's language reference, which comes with it: the topics that are mostly prose.
TOPICS = ("objects", "naming", "exceptions", "types", "customization", "import")


def passages_of(model: str, text: str, count: int, length: int) -> np.ndarray:
    """Spread evenly over the text."""
    ids = AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    if len(ids) < count * length:
        raise SystemExit(f"the text has {len(ids)} tokens, and {count * length} are needed")
    step = len(ids) // count
    return np.array([ids[at * step :][:length] for at in range(count)])


def logits(engine: str, model: str, folder: Path, threads: int) -> np.ndarray:
    """A peer's and the reference's are kept, since they do not change."""
    target = folder / f"{engine}.npy"
    if engine.startswith("kvfork") or not target.exists():
        python, path = peers.prepare(engine, model)
        original = [model] if engine.startswith("float32:") else []
        command = [HERE / "logits.py", engine, path, str(threads), folder / "ids.npy", target]
        subprocess.run([python, *command, *original], check=True, env=peers.environment())
    found = np.load(target, mmap_mode="c")
    if engine.startswith("kvfork"):
        target.unlink()
    return found


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    means = []
    for pair in zip(reference, other, strict=True):
        p, q = (torch.from_numpy(one).double().log_softmax(-1) for one in pair)
        means.append((p.exp() * (p - q)).sum(-1).mean().item())
    return float(np.mean(means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=DEFAULT)
    parser.add_argument("--model", choices=MODELS, default="1.7B")
    parser.add_argument("--text", type=Path, help="in UTF-8; by default, Python's reference")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="of each, in tokens")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()

    usual = " ".join(" ".join(topics[name] for name in TOPICS).split())
    model, text = MODELS[args.model], args.text.read_text("utf-8") if args.text else usual
    ids = passages_of(model, text, args.passages, args.length)
    key = hashlib.sha256(f"{instruction_sets()[0]} {ids.tolist()}".encode()).hexdigest()[:8]
    folder = peers.HOME / "logits" / f"{args.model}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "ids.npy", ids)

    reference = logits("float32", model, folder, args.threads)
    print(f"SmolLM2-{args.model}, {ids.size:,} tokens, native-{instruction_sets()[0]}\n")
    print("| engine | from float32 | from its own weights |\n| --- | ---: | ---: |")
    for engine in args.engines:
        found, kind, own = logits(engine, model, folder, args.threads), engine.partition(":")[2], ""
        if kind.isupper() or kind in peers.KINDS:
            exact = f"{'kvfork-' * (kind in peers.KINDS)}float32:{kind}"
            own = f"{divergence(logits(exact, model, folder, args.threads), found):.2e}"
        print(f"| {engine} | {divergence(reference, found):.2e} | {own} |", flush=True)


if __name__ == "__main__":
    main()
