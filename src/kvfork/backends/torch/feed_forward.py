"""The parts of a layer that take each token on its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvfork.backends.torch.operators import Operators
from kvfork.backends.torch.weights import Norm, Weights
from kvfork.models.spec import ExpertsSpec, LayerInputSpec, LayerInputsSpec, MlpSpec


class Mlp:
    def __init__(self, spec: MlpSpec, weights: Weights) -> None:
        self.norms = (weights.norm(spec.norm),)
        self._activation = spec.activation
        self._gate_up = weights.linear(spec.gate, spec.up)
        self._down = weights.linear(spec.down)
        self._post_norm = weights.norm(spec.post_norm) if spec.post_norm else None
        self._output_gate = weights.linear(spec.output_gate) if spec.output_gate else None

    def __call__(self, normed: Mapping[Norm, Tensor], operators: Operators) -> Tensor:
        x = normed[self.norms[0]]
        out = self._down(operators.activate(self._gate_up(x), self._activation))
        out = operators.post_norm(out, self._post_norm)
        return out * self._output_gate(x).float().sigmoid() if self._output_gate else out


class Experts:
    def __init__(self, spec: ExpertsSpec, weights: Weights) -> None:
        self.norms = weights.norm(spec.router_norm), weights.norm(spec.norm)
        self._spec = spec
        self._router = weights.linear(spec.router)
        self._gate_up = weights.linear(spec.gate, spec.up)
        self._down = weights.linear(spec.down)
        self._scales = weights.vector(spec.scales) if spec.scales else None
        self._post_norm = weights.norm(spec.post_norm) if spec.post_norm else None

    def __call__(self, normed: Mapping[Norm, Tensor], operators: Operators) -> Tensor:
        spec, (routed, x) = self._spec, (normed[norm] for norm in self.norms)
        shares, chosen = self._route(routed)
        # Sorted, an expert's rows are one product, which reads its weights once.
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(spec.count, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        inner = operators.by_expert(x[order // spec.chosen], self._gate_up, experts, ends)
        inner = operators.activate(inner, spec.activation)
        results = operators.by_expert(inner, self._down, experts, ends)
        unsorted = torch.empty_like(results)
        unsorted[order] = results
        out = (unsorted.unflatten(0, shares.shape) * shares[..., None]).sum(1)
        return operators.post_norm(out, self._post_norm)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._router(x).float()
        top, chosen = logits.topk(self._spec.chosen)
        shares = top.softmax(1) if self._spec.renormalise else logits.softmax(1).gather(1, chosen)
        return shares if self._scales is None else shares * self._scales[chosen], chosen


class LayerInput:
    def __init__(self, spec: LayerInputSpec, weights: Weights) -> None:
        self._activation = spec.activation
        self._gate = weights.linear(spec.gate)
        self._down = weights.linear(spec.down)
        self._post_norm = weights.norm(spec.post_norm)

    def __call__(self, x: Tensor, inputs: Tensor, operators: Operators) -> Tensor:
        inner = operators.activate(torch.cat([self._gate(x), inputs], 1), self._activation)
        return operators.post_norm(self._down(inner), self._post_norm)


class LayerInputs:
    def __init__(self, spec: LayerInputsSpec, weights: Weights) -> None:
        self._spec = spec
        self._embedding = weights.linear(spec.embedding)
        self._projection = weights.linear(spec.projection)
        self._norm = weights.norm(spec.norm)

    def __call__(self, tokens: Tensor, x: Tensor, operators: Operators) -> Tensor:
        """[row, layer, size]"""
        spec = self._spec
        projected = self._projection(x).float() * spec.projection_scale
        normed = operators.norm(projected.unflatten(1, (-1, spec.norm.size)), self._norm)
        embedded = self._embedding.embed(tokens, spec.embedding_scale)
        return (normed + embedded.view(normed.shape)) * spec.scale
