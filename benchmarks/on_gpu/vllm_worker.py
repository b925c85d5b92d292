"""vLLM in a process of its own, on random weights. It times each job that comes on its input.

python vllm_worker.py MODE FOLDER CACHE_BYTES
"""

import json
import os
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

# The environment and the arguments of each. vLLM 0.35 no longer has cascade attention.
MODES = {
    "default": ({}, {}),
    "cascade": ({"VLLM_USE_V2_MODEL_RUNNER": "0"}, {"disable_cascade_attn": False}),
    "invariant": ({"VLLM_BATCH_INVARIANT": "1"}, {"attention_backend": "FLASH_ATTN"}),
}
CONTEXT = 20_480


def timed(generate, requests: list) -> float:
    """`requests` are a prompt, its samples and their new tokens."""
    start = time.perf_counter()
    results = generate()
    seconds = time.perf_counter() - start
    lengths = [[len(output.token_ids) for output in result.outputs] for result in results]
    if lengths != [[new] * n for _, n, new in requests]:
        raise RuntimeError("the samples are not of the lengths that were asked for")
    return seconds


def main(mode: str, folder: str, cache_bytes: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to its output.
    environment, options = MODES[mode]
    os.environ.update(environment, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if not find_spec("flashinfer"):
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    import vllm

    if "text_config" in json.loads(Path(folder, "config.json").read_text()):
        options = options | {"language_model_only": True, "max_num_seqs": 512}
        options |= {} if find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}
    llm = vllm.LLM(
        folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True,
        max_model_len=CONTEXT, enable_prefix_caching=True, kv_cache_memory_bytes=int(cache_bytes),
        gpu_memory_utilization=0.05,  # It only checks that so much is free.
        **options,
    )  # fmt: skip
    print(vllm.__version__, file=replies)
    for requests in map(json.loads, sys.stdin):
        prompts = [{"prompt_token_ids": prompt} for prompt, _, _ in requests]
        params = [
            vllm.SamplingParams(n=n, max_tokens=new, ignore_eos=True, detokenize=False)
            for _, n, new in requests
        ]
        print(timed(partial(llm.generate, prompts, params, use_tqdm=False), requests), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
