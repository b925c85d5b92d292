"""Recurrent layers in PyTorch operators, on stacked segments. The specs give their arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.torch.parts import DeltaHeads, Taps
from kvfork.backends.torch.segments import Segments

SPAN = 64  # Tokens that are solved for together.
HEAD_EPSILON = 1e-6  # Under the root that scales the delta rule's queries and keys.


def convolve(x: Tensor, own: Taps, states: Tensor, stacks: list[Segments]) -> Tensor:
    out, states, (_, _, taps) = torch.empty_like(x), own.states(states), own.weight.shape
    for segments in stacks:
        inputs = torch.cat([segments.read(states), segments.gather(x)], 1)
        result = inputs[:, taps - 1 :] * own.weight[:, 0, -1]
        for tap in range(taps - 1):
            result.addcmul_(inputs[:, tap : tap + segments.longest], own.weight[:, 0, tap])
        segments.scatter(result if own.bias is None else result + own.bias, out)
        last = segments.lengths[:, None] + torch.arange(taps - 1, device=x.device)
        states[segments.targets] = inputs.take_along_dim(last[..., None], 1)
    return out


def delta_rule(
    projected: Tensor, own: DeltaHeads, states: Tensor, stacks: list[Segments]
) -> Tensor:
    spec, (qkv, gate, beta, decay) = own.spec, own.split(projected)
    qkv, states = functional.silu(convolve(qkv, own.taps, states, stacks)), own.states(states)
    keys, group = 2 * spec.key_heads * spec.key_size, spec.value_heads // spec.key_heads
    qk = qkv[:, :keys].unflatten(1, (-1, spec.key_size))
    qk = qk * (qk.square().sum(2, keepdim=True) + HEAD_EPSILON).rsqrt()
    q, k = (
        x.repeat(1, group, 1) if spec.tiled else x.repeat_interleave(group, 1)
        for x in qk.chunk(2, 1)
    )
    v = qkv[:, keys:].unflatten(1, (-1, spec.value_size))
    decay = -own.log_rate.exp() * functional.softplus(decay + own.decay_bias)
    inputs, out = (q * spec.key_size**-0.5, k, v, decay, beta.sigmoid()), v.new_empty(v.shape)
    for segments in stacks:
        state = segments.read(states)
        result = _advance(state, *(segments.gather(x).transpose(1, 2) for x in inputs))
        segments.scatter(result.transpose(1, 2), out)
        states[segments.targets] = state
    return own.norm(out).flatten(1) * functional.silu(gate)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Each token's result. `state` is [segment, head, key size, value size], and moves on in place.

    The others are [segment, head, token, ...]. `decay` is a logarithm, so zeros change nothing.
    """
    if q.shape[2] > 1:
        return _in_spans(state, q, k, v, decay, beta)
    state *= decay.exp()[..., None]
    state.addcmul_(k.mT, (v - k @ state) * beta[..., None])
    return q @ state


def _in_spans(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Token i adds outer(k_i, u_i) to the state, and u_i is linear in the u before it.

    So a span's u solve one triangular system, whose only part that depends on earlier spans is
    the state at its start. All else is worked out for every span at once.
    """
    tokens = q.shape[2]
    span = min(SPAN, tokens)
    q, k, v, decay, beta = (
        functional.pad(x, (0, 0, 0, -tokens % span)).unflatten(2, (-1, span))
        for x in (q, k, v, decay[..., None], beta[..., None])
    )
    # What is left at token i of what token j added. Differences of running sums would round more.
    fade = decay.expand(*decay.shape[:-1], span).tril(-1).cumsum(-2).exp().tril()
    left = decay.cumsum(-2).exp()  # Of the state at the span's start.
    system, sides = (k @ k.mT) * fade * beta, torch.cat([v, k * left], -1) * beta
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores, q, k = (q @ k.mT) * fade, q * left, k.mT * fade[..., -1:, :]

    results = []
    for at in range(q.shape[2]):
        u = from_values[:, :, at] - from_state[:, :, at] @ state
        results.append(q[:, :, at] @ state + scores[:, :, at] @ u)
        state.mul_(left[:, :, at, -1:]).add_(k[:, :, at] @ u)
    return torch.cat(results, 2)[:, :, :tokens]
