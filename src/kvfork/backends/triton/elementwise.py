"""Functions of one value that several kernels use."""

import math

import triton.language as tl

from kvfork.backends.triton.interpreter import inline, rounded

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))
GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@inline
def read(at, mask):
    return tl.load(at, mask, 0.0).to(tl.float32)


@inline
def write(at, values, mask):
    tl.store(at, rounded(values, at.dtype.element_ty), mask)


@inline
def sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0)))


@inline
def tanh(x):
    fall = tl.exp(tl.abs(x) * -2)
    size = (1 - fall) / (1 + fall)
    return tl.where(x < 0, -size, size)


@inline
def activated(gate, up, kind: tl.constexpr, alpha: tl.constexpr, limit: tl.constexpr):
    """As `Activation` says."""
    if kind == "silu":
        logit = gate
    elif kind == "gelu":  # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        logit = (gate + gate * gate * gate * 0.044715) * GELU_SLOPE
    else:
        gate, up = tl.minimum(gate, limit), tl.maximum(tl.minimum(up, limit), -limit) + 1
        logit = gate * alpha
    return gate * sigmoid(logit) * up
