"""A GRPO step's generation with `rollout`, against TRL's own. Run it on an idle machine."""

import argparse
import random
import time
from tempfile import TemporaryDirectory

from datasets import Dataset
from drivers import load_transformers
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from workloads import MODELS

from kvfork.backends.machine import default_threads
from kvfork.compat.trl import rollout

GENERATIONS, PROMPT = 8, 512
WORDS = "the a of wall brick river stone is was near far red old and".split()  # noqa: SIM905


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--new", type=int, default=64, help="tokens of each generation")
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    args = parser.parse_args()
    name, rng = MODELS[args.model], random.Random(0)
    model, tokenizer = (
        load_transformers(name, default_threads()),
        AutoTokenizer.from_pretrained(name),
    )
    prompts = [" ".join(rng.choices(WORDS, k=PROMPT)) for _ in range(args.runs)]
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder, per_device_train_batch_size=GENERATIONS, num_generations=GENERATIONS,
            max_completion_length=args.new, generation_kwargs={"min_new_tokens": args.new},
            bf16=False, use_cpu=True, report_to="none",
        )  # fmt: skip
        dataset = Dataset.from_dict({"prompt": prompts})
        trainer = GRPOTrainer(
            model, lambda completions, **_: [0.0] * len(completions), config, dataset,
            processing_class=tokenizer,
        )  # fmt: skip

        def seconds(function, prompt: str) -> float:
            """Of the trainer's own method, so the copying of the weights counts."""
            trainer.rollout_func, start = function, time.perf_counter()
            asked, drawn, *_ = trainer._generate([prompt] * GENERATIONS)
            assert {len(ids) for ids in asked} == {PROMPT}
            assert sum(map(len, drawn)) == GENERATIONS * args.new
            return time.perf_counter() - start

        rounds = [(seconds(rollout, prompt), seconds(None, prompt)) for prompt in prompts]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"{model.dtype}: rollout {ours:.2f} s, TRL's own {theirs:.2f} s: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
