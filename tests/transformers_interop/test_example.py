import runpy
from pathlib import Path
from statistics import mean

from architectures import build_tiny
from tiny import tiny_tokenizer


def test_the_policy_gradient_example_learns_on_policy():
    train = runpy.run_path(Path(__file__).parents[2] / "examples" / "policy_gradient.py")["train"]
    steps = train(build_tiny("llama"), tiny_tokenizer(), 24, group=16, max_tokens=12, rate=3e-3)
    rewards, gaps = zip(*steps, strict=True)
    assert max(gaps) < 1e-3
    assert mean(rewards[-4:]) > mean(rewards[:4]) + 0.2
