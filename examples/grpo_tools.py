"""GRPO on a task of several tool calls, drawn by kvfork. It needs `pip install trl`.

Each box holds a note that names the next one, and the reward is how far the model follows them.
See docs/training.md.
"""

import argparse
import random

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from kvfork.compat.trl import rollout

COLOURS = ["red", "blue", "green", "white", "black", "brown", "pink", "grey"]
BOXES = 3
HELD_OUT = 32  # Trails that are played once before training, and once after.

# SmolLM2's own template has no tools. In this one a call is `look(box=red)`, to keep steps short.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for name, value in c.function.arguments | items %}{{ name }}={{ value }}{% endfor %})"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"(?P<name>\w+)\(",
            "close": ")",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+)"},
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}
LESSON = [
    {"role": "user", "content": "Try the gold box."},
    {"role": "assistant", "content": "look(box=gold)"},
    {"role": "user", "content": ""},
]


class Boxes:
    def reset(self, seed: int, **_) -> str:
        colours = random.Random(seed).sample(COLOURS, 2 * BOXES)
        self._trail, self._empty, self._found = colours[:BOXES], colours[BOXES:], 0
        return self._note()

    def look(self, box: str) -> str:
        """Read the note in a box.

        Args:
            box: Its colour.
        """
        if self._found < BOXES and box == self._trail[self._found]:
            self._found += 1
        return self._note()

    def get_reward(self) -> float:
        return self._found / BOXES

    def _note(self) -> str:
        if self._found == BOXES:
            return "Gold!"
        return f"The {self._empty[self._found]} box is empty. Try {self._trail[self._found]}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="grpo-output", help="the trainer's folder")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        args.output,
        max_steps=args.steps,
        seed=args.seed,
        per_device_train_batch_size=8,
        num_generations=8,
        num_generations_eval=1,
        max_completion_length=80,
        max_tool_calling_iterations=BOXES,
        generation_kwargs={"max_new_tokens": 10},  # Of each turn.
        pad_to_multiple_of=None,
        learning_rate=3e-5,
        gradient_checkpointing=False,
        lr_scheduler_type="constant",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": LESSON, "seed": seed} for seed in range(HELD_OUT + args.steps)]
    trainer = GRPOTrainer(
        args.model,
        args=config,
        train_dataset=Dataset.from_list(rows[HELD_OUT:]),
        eval_dataset=Dataset.from_list(rows[:HELD_OUT]),
        processing_class=tokenizer,
        environment_factory=Boxes,
        rollout_func=rollout,
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    print("reward at each step:", *(f"{reward:.2f}" for reward in rewards))
    print(f"reward on held-out trails: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
