"""Both logprobs, entropy and confidence from one sampler, against their definitions."""

import math

import pytest
import torch

from kvfork.sampling.metadata import SamplingMetadata


def check_measures(sample, vocab):
    """`sample(logits, metadata, uniforms)` is `by_hand.sample` on some backend."""
    spreads = torch.tensor([[0.5], [3], [30]])
    logits = torch.randn(3, vocab, generator=torch.Generator().manual_seed(0)) * spreads
    logits[1, 7:] = -math.inf  # Fewer tokens than confidence takes.
    plain = [
        SamplingMetadata(row=row, temperature=heat, top_k=top_k, raw=raw, top_logprobs=2 * raw)
        for row, heat, top_k, raw in [(0, 0.7, 5, True), (1, 0, 0, True), (2, 9, 0, False)]
    ]
    asked = [one._replace(measures=7) for one in plain]
    *found, unasked = sample(logits, [*asked, plain[-1]], 0.3)
    expected = sample(logits, plain, 0.3)
    # Asking changes nothing else, for that row or for others.
    assert [(*one[:2], [*one[2].items()]) for one in [*found, unasked]] == [*expected, expected[-1]]
    for one, row, (token, _, _, measures) in zip(plain, logits.double(), found, strict=True):
        kept = row.masked_fill(row < row.topk(one.top_k or vocab).values[-1], -math.inf)
        likeliest = row.log_softmax(0).topk(20).values
        logprob = (kept / (one.temperature or 1)).log_softmax(0)[token]
        entropy = torch.distributions.Categorical(logits=row).entropy()
        defined = torch.stack([logprob, entropy, -likeliest[likeliest.isfinite()].mean()])
        assert measures == pytest.approx(defined.tolist(), abs=1e-4)
