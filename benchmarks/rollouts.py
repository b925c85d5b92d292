"""A GRPO step's generation with `rollout`, against TRL's own. Run it on an idle machine.

With `--turns`, it counts the tokens that a rollout with tools computes.
"""

import argparse
import random
import time
from itertools import groupby
from tempfile import TemporaryDirectory

from datasets import Dataset
from drivers import load_transformers
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from workloads import MODELS

from kvfork.backends.machine import default_threads
from kvfork.compat.trl import rollout
from kvfork.compat.trl.local import ENGINES

GENERATIONS, PROMPT, RESULT = 8, 512, 32
WORDS = "the a of wall brick river stone is was near far red old and".split()  # noqa: SIM905
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EVERY_REPLY_IS_A_CALL = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"[\s\S]",
            "close": "<|im_end|>",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "search", "arguments": {}}},
        }
    },
}


def trainer_of(model, tokenizer, folder: str, prompts: list, tools=None, **settings) -> GRPOTrainer:
    config = GRPOConfig(
        folder, per_device_train_batch_size=GENERATIONS, num_generations=GENERATIONS,
        bf16=False, use_cpu=True, report_to="none", **settings,
    )  # fmt: skip
    return GRPOTrainer(
        model, lambda completions, **_: [0.0] * len(completions), config,
        Dataset.from_dict({"prompt": prompts}), processing_class=tokenizer, tools=tools,
    )  # fmt: skip


def time_one_turn(model, tokenizer, folder: str, prompts: list[str], new: int) -> None:
    settings = {"max_completion_length": new, "generation_kwargs": {"min_new_tokens": new}}
    trainer = trainer_of(model, tokenizer, folder, prompts, **settings)

    def seconds(function, prompt: str) -> float:
        """Of the trainer's own method, so the copying of the weights counts."""
        trainer.rollout_func, start = function, time.perf_counter()
        asked, drawn, *_ = trainer._generate([prompt] * GENERATIONS)
        assert {len(ids) for ids in asked} == {PROMPT}
        assert sum(map(len, drawn)) == GENERATIONS * new
        return time.perf_counter() - start

    rounds = [(seconds(rollout, prompt), seconds(None, prompt)) for prompt in prompts]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"{model.dtype}: rollout {ours:.2f} s, TRL's own {theirs:.2f} s: {theirs / ours:.1f}x")


def count_turns(model, tokenizer, folder: str, prompt: str, new: int, turns: int) -> None:
    rng, chat = random.Random(1), [{"role": "user", "content": prompt}]

    def search() -> str:
        """Find some words."""
        return " ".join(rng.choices(WORDS, k=RESULT))

    tokenizer.chat_template, tokenizer.response_template = TOOL_TEMPLATE, EVERY_REPLY_IS_A_CALL
    trainer = trainer_of(
        model, tokenizer, folder, [chat], [search], max_tool_calling_iterations=turns - 1,
        max_completion_length=turns * (new + 2 * RESULT),
        generation_kwargs={"min_new_tokens": new, "max_new_tokens": new},
    )  # fmt: skip
    found = rollout([chat] * GENERATIONS, trainer)
    prompt_ids, distinct, afresh = found["prompt_ids"][0], set(), 0
    for completion, mask in zip(found["completion_ids"], found["env_mask"], strict=True):
        # A token is computed for the logits that follow it, so the last one never is.
        distinct |= {tuple(completion[:end]) for end in range(1, len(completion))}
        length, drawn_turns = len(prompt_ids), 0
        for drawn, run in groupby(mask):
            length, drawn_turns = length + len(list(run)), drawn_turns + drawn
            afresh += drawn * (length - 1)
        assert drawn_turns == turns
    computed, needed = ENGINES[trainer].stats().tokens_computed, len(prompt_ids) + len(distinct)
    print(
        f"{GENERATIONS} rollouts of {turns} turns: {computed:,} tokens computed, {needed:,} "
        f"distinct, {afresh:,} if each turn began afresh"
    )
    assert computed == needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--new", type=int, default=64, help="tokens of each generation or turn")
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    parser.add_argument("--turns", type=int, help="count tokens over so many turns, untimed")
    args = parser.parse_args()
    name, rng = MODELS[args.model], random.Random(0)
    loaded = load_transformers(name, default_threads()), AutoTokenizer.from_pretrained(name)
    prompts = [" ".join(rng.choices(WORDS, k=PROMPT)) for _ in range(args.runs)]
    with TemporaryDirectory() as folder:
        if args.turns:
            count_turns(*loaded, folder, prompts[0], args.new, args.turns)
        else:
            time_one_turn(*loaded, folder, prompts, args.new)


if __name__ == "__main__":
    main()
