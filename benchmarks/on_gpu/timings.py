"""A decoding step against the GPU's bandwidth, and attention against PyTorch's."""

from functools import partial

import torch
from attention_cases import batch_of, dense, shape_of
from limit import Costs, Group
from torch.nn.functional import scaled_dot_product_attention

from kvfork.backends.base import AttentionParams
from kvfork.backends.triton.backend import TritonBackend
from kvfork.backends.triton.graphs import Graphs
from on_gpu.accuracy import TOLERANCES
from on_gpu.bench import BLOCK, Bench, config_of, params_of, prompt_of

REPEATS, STEP_TARGET = 8, 1.25


def step(bench: Bench) -> None:
    """A decoding step of 64 rows on the 8B shape, against reading its bytes once."""
    (length, samples, new), name = (3, 2, 3) if bench.tiny else (4096, 64, 128), _model(bench)
    data = torch.ones(1 << 14 if bench.tiny else 1 << 29, device=bench.device)
    copy = bench.best(partial(torch.empty_like(data).copy_, data), REPEATS)
    bandwidth = data.nbytes / min(copy / 2, bench.best(data.sum, REPEATS))
    bench.report("memory", f"{bandwidth / 1e9:.0f} GB/s")
    rates, average = (
        {"flops": float("inf"), "bytes": bandwidth},
        Group(samples, length, length + new // 2),
    )
    reading, prompt = Costs.of(config_of(name)).step(rates, [average]), prompt_of(name, length)
    with bench.llm(bench.model(name), prefix_cache=False) as llm:
        start, whole = (
            bench.best(partial(llm.generate, [prompt], params_of(samples, tokens)))
            for tokens in (2, new)
        )
    seconds = (whole - start) / (new - 2)
    figures = f"{seconds * 1e3:.2f} ms, {seconds / reading:.2f}x reading everything once"
    bench.report(f"{name}, {length}/{samples}/{new}", figures, seconds / reading <= STEP_TARGET)


def kernel(bench: Bench) -> None:
    """One layer's attention against PyTorch's fused one: a prompt, and then decoding."""
    ours, fused = _time_prompt(bench, length := 32 if bench.tiny else 8192)
    figures = f"{ours * 1e6:.0f} us, fused {fused * 1e6:.0f} us: {fused / ours:.2f}x"
    bench.report(f"a prompt of {length} tokens", figures, fused / ours >= 0.5)
    sizes = [(32, 2)] if bench.tiny else [(4096, 256), (4096, 64), (512, 16)]
    for prompt, samples in sizes:
        for shared, target in (True, 15), (False, 1 / 1.2):
            label = f"{prompt} {'shared' if shared else 'unshared'} tokens, {samples} samples"
            ours, fused = _time_attention(bench, label, prompt, samples, shared)
            figures = f"{ours * 1e6:.0f} us, fused {fused * 1e6:.0f} us: {fused / ours:.2f}x"
            has_target = (prompt, samples) == sizes[0]
            bench.report(label, figures, fused / ours >= target if has_target else None)


def _model(bench: Bench) -> str:
    return "tiny" if bench.tiny else "llama-3.1-8b"


def _time_prompt(bench: Bench, length: int) -> tuple[float, float]:
    """Ours writes the cache too."""
    config, blocks = config_of(_model(bench)), length // BLOCK
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    backend = TritonBackend(
        shape_of(1, kv_heads, size, blocks, BLOCK, torch.bfloat16), bench.device
    )
    qkv = [
        backend.cache.new_empty(length, count, size).normal_()
        for count in (heads, kv_heads, kv_heads)
    ]
    backend.prepare(batch_of([(range(blocks), 0, length)], BLOCK))
    ours = partial(backend.attend, 0, *qkv, AttentionParams(size**-0.5))
    by_head = (x.transpose(0, 1)[None].contiguous() for x in qkv)
    fused = partial(scaled_dot_product_attention, *by_head, is_causal=True, enable_gqa=True)
    return bench.best(ours, 1 if bench.tiny else REPEATS), bench.best(fused, REPEATS)


def _time_attention(bench: Bench, label: str, prompt: int, samples: int, shared: bool):
    config, repeats = config_of(_model(bench)), 1 if bench.tiny else REPEATS
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size, blocks, length = config.head_dim, prompt // BLOCK, prompt + BLOCK
    firsts = [0 if shared else i * blocks for i in range(samples)]
    own = firsts[-1] + blocks
    tables = [[*range(first, first + blocks), own + i] for i, first in enumerate(firsts)]
    # Calls take turns among layers, or a shared prefix would stay in the GPU's own cache.
    layers = repeats if shared else 1
    shape = shape_of(layers, kv_heads, size, own + samples, BLOCK, torch.bfloat16)
    backend, params = TritonBackend(shape, bench.device), AttentionParams(size**-0.5)
    backend.cache.normal_()
    q, k, v = (
        backend.cache.new_empty(samples, count, size).normal_()
        for count in (heads, kv_heads, kv_heads)
    )
    q *= 3  # Sharp weights, so that the result is not an average close to zero.
    backend.prepare(batch_of([(table, length - 1, length) for table in tables], BLOCK))
    found = backend.attend(0, q, k, v, params).float().cpu()

    held = torch.tensor(tables, device=bench.device)
    keys, values = (
        part[held].flatten(1, 2).transpose(1, 2).contiguous() for part in backend.keys_values(0)
    )
    for i in 0, samples - 1:
        alone = (part[i].transpose(0, 1).cpu() for part in (keys, values))
        error = (found[i] - dense(q[i : i + 1].cpu(), *alone, params)).abs().max().item()
        bench.check(f"{label}, sample {i}: off by {error:.1e}", error < TOLERANCES[q.dtype])

    def attend() -> None:
        for turn in range(repeats):
            backend.attend(turn % layers, q, k, v, params)

    # As a graph, since launching the kernels from Python takes longer than running them.
    ours = bench.best(Graphs(bench.device).capture(attend), repeats) / repeats
    rivals = [  # The faster counts: a group's heads as heads, or as a sequence of queries.
        partial(scaled_dot_product_attention, q[:, :, None], keys, values, enable_gqa=True),
        partial(scaled_dot_product_attention, q.unflatten(1, (kv_heads, -1)), keys, values),
    ]
    return ours, min(bench.best(rival, repeats) for rival in rivals)
