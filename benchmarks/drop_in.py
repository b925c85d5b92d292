"""One `generate` call with and without `custom_generate=kvfork.hf_generate`, set-up included.

python benchmarks/drop_in.py 128/8/128 2048/32/64
python benchmarks/drop_in.py --model distilbert/distilgpt2 768/32/64
"""

import argparse
import random
import time

import torch
from machine import has_bf16
from transformers import AutoModelForCausalLM
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, Workload, random_prompt

import kvfork
from kvfork.backends.machine import default_threads


def seconds(model, workload: Workload, **more) -> float:
    rng, longest = random.Random(0), max(workload.lengths)
    rows = [[0] * (longest - length) + random_prompt(rng, length) for length in workload.lengths]
    input_ids = torch.tensor(rows)
    start = time.perf_counter()
    tokens = model.generate(
        input_ids=input_ids,
        attention_mask=(input_ids > 0).long(),
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=TOP_K,
        top_p=TOP_P,
        num_return_sequences=workload.n,
        max_new_tokens=workload.new,
        min_new_tokens=workload.new,
        pad_token_id=0,
        **more,
    )
    elapsed = time.perf_counter() - start
    assert tokens.shape == (len(rows) * workload.n, longest + workload.new)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["128/8/128"], metavar="PROMPT/SAMPLES/NEW")
    parser.add_argument("--model", default=MODELS["135M"])
    faster = "bfloat16" if has_bf16() else "float32"  # For transformers.
    parser.add_argument("--dtype", default=faster, help="of the model, on both sides")
    parser.add_argument("--skip-plain", action="store_true", help="time the drop-in alone")
    args = parser.parse_args()
    torch.set_num_threads(default_threads())
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.generate(torch.tensor([[100, 101]]), max_new_tokens=2, pad_token_id=0)  # Reads the file.
    print(f"{args.model}, {model.dtype}, {torch.get_num_threads()} threads")
    for text in args.workloads:
        workload = Workload.parse(text)
        ours = seconds(model, workload, custom_generate=kvfork.hf_generate)
        print(f"{text}: hf_generate {ours:.2f} s", end="", flush=True)
        if not args.skip_plain:
            plain = seconds(model, workload)
            print(f", generate {plain:.2f} s, {plain / ours:.1f} times as fast", end="")
        print()


if __name__ == "__main__":
    main()
