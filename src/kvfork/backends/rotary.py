"""The frequencies of a rotary embedding."""

import math

import torch

from kvfork.models.rotary import Linear, Llama3, LongRope, RotarySpec, Yarn


def frequencies(rotary: RotarySpec) -> torch.Tensor:
    """One for each pair. They round as in transformers: a last bit shows at far positions."""
    pairs = rotary.size // 2
    turning = pairs if rotary.turning is None else rotary.turning
    numbers = torch.arange(turning, dtype=torch.float32, device="cpu")
    periods = rotary.theta ** (2 * numbers / rotary.size)
    rates = 1.0 / periods
    match rotary.scaling:
        case Linear(factor):
            rates = rates / factor
        case LongRope(factors):
            rates = 1.0 / (periods.new_tensor(factors) * periods)
        case Yarn(factor, first, last):
            kept = 1 - ((numbers - first) / (last - first)).clamp(0, 1)
            rates = 1.0 / (factor * periods) * (1 - kept) + rates * kept
        case Llama3(factor, low, high, original):
            kept = ((original / (2 * math.pi / rates) - low) / (high - low)).clamp(0, 1)
            rates = (1 - kept) * rates / factor + kept * rates
    return torch.nn.functional.pad(rates, (0, pairs - turning))
