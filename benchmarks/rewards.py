"""Rewards of many samples of one prompt, against transformers' batch. Run it on an idle machine."""

import argparse
import random

import torch
from machine import has_bf16
from transformers import AutoModelForSequenceClassification
from workloads import MODELS, best_time, random_prompt

from kvfork import LLM
from kvfork.backends.machine import default_threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["135M"], help="it gets a random head")
    parser.add_argument("--prompt", type=int, default=2048, help="its tokens")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64, help="of each sample")
    parser.add_argument("--batch", type=int, default=64, help="rows that transformers runs at once")
    parser.add_argument("--runs", type=int, default=2)
    args, threads, rng = parser.parse_args(), default_threads(), random.Random(0)

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if has_bf16() else torch.float32  # The faster for transformers.
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=1, pad_token_id=0, dtype=dtype
    ).eval()

    def samples() -> list[list[int]]:
        prompt = random_prompt(rng, args.prompt)
        return [prompt + random_prompt(rng, args.tokens) for _ in range(args.samples)]

    @torch.inference_mode()
    def theirs(rows: list[list[int]]) -> torch.Tensor:
        batches = torch.tensor(rows).split(args.batch)
        return torch.cat([model(input_ids=one, use_cache=False).logits for one in batches]).float()

    jobs = [samples() for _ in range(args.runs)]  # No run finds its prompt in a cache.

    def measure(score) -> tuple[float, torch.Tensor]:
        score([[100] * 32])
        left, found = iter(jobs), []
        return best_time(lambda: found.append(score(next(left))), args.runs), torch.cat(found)

    with LLM(model, threads=threads) as llm:
        seconds, rewards = measure(llm.rewards)
        computed = (llm.stats().tokens_computed - 32) // args.runs
    peer, expected = measure(theirs)
    print(f"{args.samples} x {args.tokens} tokens after {args.prompt}, {dtype}, {threads} threads")
    print(f"kvfork {seconds:.2f} s, transformers {peer:.2f} s: {peer / seconds:.1f}x")
    print(f"tokens computed: {computed:,} of {args.samples * (args.prompt + args.tokens):,}")
    gap = (rewards - expected).abs().max()
    print(f"largest gap: {gap:.1e}, where rewards have a spread of {expected.std():.2f}")


if __name__ == "__main__":
    main()
