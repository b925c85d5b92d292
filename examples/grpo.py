"""TRL's GRPOTrainer, with kvfork drawing its rollouts. It needs `pip install trl`.

The task is a toy: answer without the letter "e". See docs/training.md.
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kvfork.compat.trl import rollout

QUESTIONS = ["What is a cat?", "Why is it cold?", "What is music?", "How do birds fly?"]


def words_without_e(completions: list, **_) -> list[float]:
    texts = [completion[0]["content"].lower().split() for completion in completions]
    return [sum("e" not in word for word in words) / max(1, len(words)) for words in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--output", default="grpo-output", help="the trainer's folder")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=12,
        learning_rate=5e-5,
        gradient_checkpointing=False,
        lr_scheduler_type="constant",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    dataset = Dataset.from_dict({"prompt": prompts})
    GRPOTrainer(args.model, words_without_e, config, dataset, rollout_func=rollout).train()


if __name__ == "__main__":
    main()
