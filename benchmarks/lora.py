"""What LoRAs cost in a step and in an update, and what merging loses. Run it on an idle machine."""

import argparse
import pydoc_data.topics
import time
from copy import deepcopy
from dataclasses import replace
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P

from kvfork import LLM, SamplingParams

PARAMS = SamplingParams(
    temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P, ignore_eos=True, seed=0, max_tokens=64
)
_SALTS = map(str, count())


def with_lora(name: str):
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(0, 1e-4)
    return model


def timed(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def steps(name: str, runs: int, **options) -> None:
    """With and without take turns, and the cost is the median of the runs' ratios."""
    model, generator = with_lora(name), torch.Generator().manual_seed(0)
    print(
        "| adapters | workload | without, s | with, s | cost |\n| --- | --- " + "| ---: " * 3 + "|"
    )
    with LLM(name, speculate=False, **options) as llm:
        for lora in range(8):
            llm.load_lora(str(lora), model)
        del model

        def run(prompts: list[list[int]], n: int, adapted: bool) -> float:
            one = replace(PARAMS, n=n, cache_salt=next(_SALTS))
            each = [replace(one, lora=str(at) if adapted else None) for at in range(len(prompts))]
            return timed(lambda: llm.generate(prompts, each, progress=False))

        run([[5] * 64], 16, True)
        for adapters, n in (1, 16), (8, 16), (8, 2):
            prompts = torch.randint(100, 40_000, (adapters, 512), generator=generator).tolist()
            pairs = [(run(prompts, n, False), run(prompts, n, True)) for _ in range(runs)]
            plain, adapted = map(median, zip(*pairs, strict=True))
            cost = median(b / a for a, b in pairs) - 1
            workload = f"{adapters} x " * (adapters > 1) + f"512/{n}/64"
            print(
                f"| {adapters} | {workload} | {plain:.2f} | {adapted:.2f} | {cost:.1%} |",
                flush=True,
            )


def updates(name: str, runs: int, **options) -> None:
    model, plain = with_lora(name), AutoModelForCausalLM.from_pretrained(name)
    with (
        LLM(name, **options) as whole,
        LLM(model, **options) as llm,
        TemporaryDirectory() as folder,
    ):
        model.save_pretrained(folder)
        actions = {
            "`load_weights`, whole": lambda: whole.load_weights(plain),
            "`load_weights`, the same PEFT model": lambda: llm.load_weights(model),
            "`load_lora`, a PEFT model": lambda: llm.load_lora("a", model),
            "`load_lora`, a folder": lambda: llm.load_lora("a", folder),
        }
        rounds = [[timed(action) for action in actions.values()] for _ in range(1 + runs)][1:]
    times = list(map(median, zip(*rounds, strict=True)))
    print("| update | ms | of a whole one |\n| --- | ---: | ---: |")
    for label, seconds in zip(actions, times, strict=True):
        print(f"| {label} | {1000 * seconds:,.0f} | 1/{times[0] / seconds:.0f} |", flush=True)


def young(name: str, runs: int, **options) -> None:
    """Of the change in each token's logprob, against that in float32."""
    model, topics = with_lora(name), sorted(pydoc_data.topics.topics.values(), key=len)[-32:]

    def change(llm: LLM, weights) -> torch.Tensor:
        texts, found = [llm.tokenizer.encode(one)[:512] for one in topics], []
        for given in name, weights:
            llm.load_weights(given)
            scores = llm.logprobs([one[:1] for one in texts], [one[1:] for one in texts])
            found.append(torch.tensor([logprob for some in scores for logprob in some]))
        return found[1] - found[0]

    with LLM(name, dtype="float32") as llm:
        true = change(llm, model)
    print(f"{len(true):,} tokens, whose logprobs change by {true.square().mean().sqrt():.1e} (RMS)")
    print("| adapter | share of the change | error, RMS |\n| --- | ---: | ---: |")
    with LLM(name, **options) as llm:
        for label, weights in ("unmerged", model), ("merged", deepcopy(model).merge_and_unload()):
            found = change(llm, weights)
            share, error = found @ true / (true @ true), (found - true).square().mean().sqrt()
            print(f"| {label} | {share:.2f} | {error:.1e} |", flush=True)


def main() -> None:
    tables = {one.__name__: one for one in (steps, updates, young)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--quantization")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    for table in args.only:
        tables[table](MODELS[args.model], args.runs, quantization=args.quantization)
        print()


if __name__ == "__main__":
    main()
