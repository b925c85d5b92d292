"""Equal bits, in each way that `tests/engine/test_identical.py` asks of the native backend."""

from dataclasses import replace
from functools import partial

import torch

from on_gpu.bench import BLOCK, Bench, params_of, prompt_of


def bits(bench: Bench) -> None:
    """Nothing but the request decides a bit of its result."""
    if bench.tiny:
        return compare(bench, "tiny", torch.float32, block_sizes=(3,))
    # Each dtype has all its kernels to compile, so the others come last.
    for name, dtype, block_sizes in [
        ("llama", torch.bfloat16, (3,)),
        ("mistral", torch.bfloat16, (1, 24, 48, 512)),
        ("llama", torch.float16, ()),
        ("llama", torch.float32, ()),
    ]:
        bench.attempt(name, partial(compare, bench, name, dtype, block_sizes))
    return None


def compare(bench: Bench, name: str, dtype: torch.dtype, block_sizes: tuple[int, ...] = ()) -> None:
    # The samples fork inside the second span of keys, and cross into the third.
    length, new, n, many = (3, 2, 2, 3) if bench.tiny else (1013, 24, 4, 70)
    model, prompt = bench.model(name, dtype), prompt_of(name, length)
    # With two tokens to choose from, some samples merge.
    params = params_of(
        n, new, **{"top_k": 0, "top_p": 1} if bench.tiny else {"top_k": 2}, top_logprobs=2
    )
    engine = partial(bench.llm, model, num_blocks=2048)

    def check(way: str, found, expected) -> None:
        bench.check(f"{name}, {str(dtype).removeprefix('torch.')}, {way}", found == expected)

    with engine() as llm:
        expected = llm.generate([prompt], params)[0].outputs
        check("n = 1", llm.generate([prompt], replace(params, n=1))[0].outputs, expected[:1])
        check(
            f"n = {many}", llm.generate([prompt], replace(params, n=many))[0].outputs[:n], expected
        )
    with engine(prefix_cache=False) as llm:
        others = [
            prompt_of(name, 9, 1),
            [*prompt[: length // 2], 7],
            prompt,
            prompt_of(name, length + 5, 2),
        ]
        each = [params_of(2, new, presence_penalty=1.0, top_logprobs=20), *[params] * 3]
        check("other requests", llm.generate(others, each, progress=False)[2].outputs, expected)
        tokens, logprobs = expected[-1].token_ids, expected[-1].token_logprobs
        check("scored", llm.logprobs(llm.branch(prompt), [tokens]), [logprobs])
        check(
            "prefilled",
            llm.logprobs(llm.branch(prompt + tokens[:-1]), [tokens[-1:]]),
            [logprobs[-1:]],
        )
        warm = params_of(1, new, top_k=0, top_p=1.0, logprobs_mode="sampling")
        [drawn] = llm.generate([prompt], warm)[0].outputs
        scored = llm.logprobs(llm.branch(prompt), [drawn.token_ids], warm.temperature)
        check("scored at a temperature", scored, [drawn.token_logprobs])

    tight = (length + new) // BLOCK + 1  # Room for one sample at a time.
    ways = [{"share": False}, {"merge": True}, {"backend": "triton"}, {"max_batch_tokens": 77}]
    ways += [{"max_batch_tokens": 3, "threads": 2}, {"num_blocks": tight}]
    ways += [{"num_blocks": tight + 2, "prefix_cache": False}]
    for options in ways + [{"block_size": size} for size in block_sizes]:
        with engine(**options) as llm:
            found = llm.generate([prompt], params)[0].outputs
            check(f"{options}, {llm.stats().preemptions} preemptions", found, expected)

    def grow(**options):
        with engine(**options) as llm:
            kept = level = [llm.branch(prompt[:70])]
            for _ in range(1 if bench.tiny else 3):
                level = [child for branch in level for child in branch.fork(n - 1)]
                llm.extend(level, params_of(1, min(new, 11)))
                kept = kept + level
            return [(branch.token_ids, branch.token_logprobs) for branch in kept]

    tree = grow()
    for options in {"num_blocks": 12}, {"share": False, "prefix_cache": False}:
        check(f"a tree, {options}", grow(**options), tree)
