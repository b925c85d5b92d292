"""Tree search, beam search and the prefix cache, each against the other way to do it."""

import json
import random
import subprocess
import sys
import time

from drivers import load_transformers, openvino_sampler
from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P, best_time, random_prompt

MODEL, PROMPT, DEPTH, FAN_OUT, LEVEL_TOKENS, RUNS = MODELS["135M"], 1024, 4, 3, 32, 2
rng = random.Random(1)


def best_on_new_prompts(action, runs: int = RUNS) -> float:
    """`action` takes a prompt that no cache has seen."""
    prompts = [random_prompt(rng, PROMPT) for _ in range(runs)]
    return best_time(lambda: action(prompts.pop()), runs)


def openvino_tree(folder: str, threads: int) -> dict[str, float]:
    """It is given each node's tokens: once with n children, and once for each child."""
    sample = openvino_sampler(folder, threads, prefix_cache=True)
    sample([[100] * 32], 4, 4)

    def grow(prompt, copies):
        level = [prompt]
        for depth in range(DEPTH):
            level = [node for node in level for _ in range(copies)]
            drawn = sample(level, FAN_OUT // copies, LEVEL_TOKENS)
            level = [node + new for node, news in zip(level, drawn, strict=True) for new in news]
            # Siblings must be separate draws. Deeper down the model loops, and many are alike.
            assert depth or len({tuple(node) for node in level}) == FAN_OUT

    return {
        f"{FAN_OUT} samples a node": best_on_new_prompts(lambda prompt: grow(prompt, 1)),
        "a request a child": best_on_new_prompts(lambda prompt: grow(prompt, FAN_OUT), 1),
    }


def trees() -> None:
    import peers

    from kvfork import LLM, SamplingParams
    from kvfork.backends.machine import default_threads

    params = SamplingParams(
        max_tokens=LEVEL_TOKENS, ignore_eos=True, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P
    )

    def measure(runs, **options):
        def grow(prompt):
            level = [llm.branch(prompt)]
            for _ in range(DEPTH):
                level = [child for node in level for child in node.fork(FAN_OUT)]
                llm.extend(level, params)

        with LLM(MODEL, speculate=False, kv_memory="8GiB", **options) as llm:
            return best_on_new_prompts(grow, runs), llm.stats().peak_blocks_used

    python, folder = peers.prepare("openvino", MODEL)
    (seconds, blocks), (_, unshared) = measure(RUNS), measure(1, share=False)
    print(f"tree: kvfork {seconds:.2f} s")
    print(f"tree: {blocks} blocks, {unshared} with share=False: {unshared / blocks:.1f}x")
    command = [python, __file__, folder, str(default_threads())]
    for way, peer in json.loads(subprocess.check_output(command).splitlines()[-1]).items():
        print(f"tree: OpenVINO, {way}, {peer:.2f} s: {peer / seconds:.2f}x")


def beams() -> None:
    import torch

    from kvfork import LLM, BeamSearchParams
    from kvfork.backends.machine import default_threads

    with LLM(MODEL, speculate=False) as llm:
        params = BeamSearchParams(beam_width=16, max_tokens=64, ignore_eos=True)
        seconds = best_on_new_prompts(lambda prompt: llm.beam_search([prompt], params))
    model = load_transformers(MODEL, default_threads())
    options = {"num_beams": 16, "min_new_tokens": 64, "max_new_tokens": 64}
    peer = best_on_new_prompts(lambda prompt: model.generate(torch.tensor([prompt]), **options), 1)
    print(f"beams: kvfork {seconds:.2f} s, transformers {peer:.1f} s: {peer / seconds:.1f}x")


def first_token() -> None:
    from kvfork import LLM, SamplingParams

    prompt, times = random_prompt(random.Random(0), 2048), []
    with LLM(MODEL, speculate=False) as llm:
        llm.generate([[100] * 32], SamplingParams(max_tokens=4))
        for _ in range(2):
            start = time.perf_counter()
            next(llm.stream(prompt))
            times.append(time.perf_counter() - start)
    print(f"first token: {times[0]:.2f} s, then {times[1]:.3f} s: {times[0] / times[1]:.0f}x")


if __name__ == "__main__":
    if len(sys.argv) == 3:  # In OpenVINO's environment, which has no kvfork.
        print(json.dumps(openvino_tree(sys.argv[1], int(sys.argv[2]))))
    else:
        first_token()
        trees()
        beams()
