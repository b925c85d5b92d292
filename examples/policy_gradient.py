"""Group-relative policy gradient: kvfork draws the rollouts, and PyTorch takes the step.

The task is a toy: answer without the letter "e". See docs/training.md.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvfork import LLM, Result, SamplingParams

QUESTIONS = ["What is a cat?", "Why is it cold?", "What is music?", "How do birds fly?"]
TEMPERATURE = 1.0


def reward(text: str) -> float:
    """The share of words with no "e"."""
    words = text.lower().split()
    return sum("e" not in word for word in words) / max(1, len(words))


def token_logprobs(model, result: Result) -> tuple[torch.Tensor, torch.Tensor]:
    """The trainer's logprobs of a group's tokens, and a mask of those that are not padding."""
    prompt, samples = result.prompt_token_ids, [output.token_ids for output in result.outputs]
    width = max(map(len, samples))
    # Padding on the right needs no attention mask: no token looks ahead.
    ids = torch.tensor([prompt + s + [0] * (width - len(s)) for s in samples], device=model.device)
    mask = torch.tensor([[i < len(s) for i in range(width)] for s in samples], device=model.device)
    logits = model(ids[:, :-1], logits_to_keep=width, use_cache=False).logits
    logprobs = (logits / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(2, ids[:, -width:, None])[..., 0], mask


def train(model, tokenizer, steps: int, group: int, max_tokens: int, rate: float):
    """Yields each step's mean reward, and the largest gap between the two sides' logprobs."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate)
    with LLM(model, tokenizer=tokenizer) as llm:
        for step in range(steps):
            params = SamplingParams(
                n=group,
                max_tokens=max_tokens,
                temperature=TEMPERATURE,
                logprobs_mode="sampling",
                seed=step,
            )
            question = QUESTIONS[step % len(QUESTIONS)]
            [result] = llm.chat([{"role": "user", "content": question}], params)
            llm.release_cache()  # The backward pass can have its memory.

            rewards = torch.tensor([reward(output.text) for output in result.outputs])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            logprobs, mask = token_logprobs(model, result)
            loss = -(advantages.to(model.device)[:, None] * logprobs)[mask].mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            llm.load_weights(model)

            drawn = torch.tensor([p for output in result.outputs for p in output.token_logprobs])
            yield rewards.mean().item(), (logprobs.detach()[mask].cpu() - drawn).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--rate", type=float, default=3e-5)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    steps = train(model, tokenizer, args.steps, args.group, args.max_tokens, args.rate)
    for step, (mean, gap) in enumerate(steps):
        print(f"step {step:2}  reward {mean:.2f}  logprob gap {gap:.0e}", flush=True)


if __name__ == "__main__":
    main()
