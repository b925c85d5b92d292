"""TRL's AsyncGRPOTrainer trains a LoRA against `kvfork serve`. It needs trl, peft and aiohttp.

Start the server first, so that it may read the adapters that the trainer saves:

    kvfork serve --dtype float32 --admin --weights-dir async-grpo-output

The task is a toy: answer without the letter "e". See docs/server.md.
"""

import argparse
from itertools import pairwise
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

QUESTIONS = ["What is a cat?", "Why is it cold?", "What is music?", "How do birds fly?"]


def words_without_e(completions: list, **_) -> list[float]:
    texts = [completion[0]["content"].lower().split() for completion in completions]
    return [sum("e" not in word for word in words) / max(1, len(words)) for words in texts]


def packed_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **options):
    """What the trainer asks of FlashAttention, which needs a GPU: causal, over packed sequences."""
    if options["window_size"] != (-1, -1) or "softcap" in options:
        raise ValueError("without a GPU, this example takes no sliding window and no soft cap")
    outputs = []
    for rows, columns in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        parts = query[slice(*rows)], key[slice(*columns)], value[slice(*columns)]
        q, k, v = (part.transpose(0, 1) for part in parts)
        mask = causal_lower_right(q.shape[1], k.shape[1])
        output = scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--output", default="async-grpo-output", help="under --weights-dir")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        kernel = SimpleNamespace(flash_attn_varlen_func=packed_attention)
        async_grpo_trainer._flash_attn = lambda *_: kernel
        async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # It asks CUDA.
    config = AsyncGRPOConfig(
        args.output,
        vllm_server_base_url=args.server,
        max_steps=args.steps,
        num_generations=8,
        max_completion_length=args.max_tokens,
        token_budget=256,
        max_concurrent_rollouts=16,
        learning_rate=1e-3,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
        report_to="none",
    )
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    dataset = Dataset.from_dict({"prompt": prompts})
    lora = LoraConfig(r=16, target_modules="all-linear")
    AsyncGRPOTrainer(args.model, words_without_e, config, dataset, peft_config=lora).train()


if __name__ == "__main__":
    main()
