"""What the host does on `triton-graphs` in a large job, with kernels that are not launched."""

import random

import torch
from tiny import VOCAB, prompt_of, runner_of, save_tiny

from kvfork import SamplingParams
from kvfork.backends.triton import attention_kernels, graphs, sampling_kernel


def test_a_job_of_mixed_lengths_overlaps_and_replays(make_llm, tmp_path, device, monkeypatch):
    def launcher(kernel, grid):
        def launch(out, *_, **__):
            if kernel is sampling_kernel.sample:
                out[:, 0, 0] = torch.randint(VOCAB, (len(out),))

        return launch

    def record(_, action):
        return lambda: replays.append(action.__name__ == "sample" and action())

    torch.manual_seed(0)
    monkeypatch.setattr(type(attention_kernels.attend), "__getitem__", launcher)
    monkeypatch.setattr(graphs.Graphs, "capture", record)
    model = save_tiny(tmp_path, num_hidden_layers=1, max_position_embeddings=2048)
    limits = {"max_batch_tokens": 2048, "max_num_seqs": 1024, "num_blocks": 40_000}
    llm = make_llm(model, backend="triton-graphs", device=device, **limits)
    runner, replays, ahead, replayed, collected = runner_of(llm), [], [], [], []
    launch, collect = runner.launch, runner.collect

    def noting(step):
        ahead.append(len(ahead) > len(collected))
        before, launched = len(replays), launch(step)
        replayed.append(len(replays) - before == 1 + bool(len(step.sampling.wanted)))
        return launched

    runner.launch, runner.collect = noting, lambda one: collected.append(1) or collect(one)
    rng = random.Random(0)
    prompts = [prompt_of(rng.randint(20, 1500), seed) for seed in range(300)]
    params = [SamplingParams(n=8, max_tokens=rng.randint(16, 400)) for _ in prompts]
    outputs = [output for result in llm.generate(prompts, params) for output in result.outputs]
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    assert sum(ahead) >= 0.95 * len(ahead)
    assert sum(replayed) >= 0.9 * len(replayed)
    print(len(ahead), sum(ahead), sum(replayed))
