"""The gated delta rule on stacked segments. `DeltaRuleSpec` gives its arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

SPAN = 64  # Tokens that are solved for together.


def advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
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
