"""The parts of a layer that take each token on its own."""

from collections.abc import Mapping

from torch import Tensor

from kvfork.backends.torch.operators import Operators
from kvfork.backends.torch.parts import ExpertWeights, Update
from kvfork.backends.torch.weights import Norm, Weights
from kvfork.models.spec import ExpertsSpec, LayerInputSpec, LayerInputsSpec, MlpSpec


class Mlp:
    def __init__(self, spec: MlpSpec, weights: Weights) -> None:
        self.norms = (weights.optional_norm(spec.norm),)
        self._gate_up = weights.linear(spec.gate, spec.up, activation=spec.activation)
        self._down = weights.linear(spec.down)
        self._post_norm = weights.optional_norm(spec.post_norm)
        self._gate = weights.linear(spec.output_gate, logits=True) if spec.output_gate else None

    def __call__(self, normed: Mapping[Norm | None, Tensor], operators: Operators) -> Update:
        x, multiply = normed[self.norms[0]], operators.multiply
        out = multiply(multiply(x, self._gate_up), self._down)
        return Update(out, self._post_norm, multiply(x, self._gate) if self._gate else None)


class Experts:
    def __init__(self, spec: ExpertsSpec, weights: Weights) -> None:
        self.norms = weights.norm(spec.router_norm), weights.norm(spec.norm)
        self._router = weights.linear(spec.router, logits=True)
        self._weights = ExpertWeights(
            spec,
            weights.linear(spec.gate, spec.up, activation=spec.activation),
            weights.linear(spec.down),
            weights.vector(spec.scales) if spec.scales else None,
            weights.optional_norm(spec.post_norm),
            weights.vector(spec.sigmoid.bias) if spec.sigmoid and spec.sigmoid.bias else None,
        )

    def __call__(
        self,
        normed: Mapping[Norm | None, Tensor],
        dense: Update | None,
        positions: Tensor,
        operators: Operators,
    ) -> Update:
        routed, x = (normed[norm] for norm in self.norms)
        logits = operators.multiply(routed, self._router)
        return Update(operators.experts(x, logits, self._weights, dense, positions))


class LayerInput:
    def __init__(self, spec: LayerInputSpec, weights: Weights) -> None:
        self._activation = spec.activation
        self._gate = weights.linear(spec.gate)
        self._down = weights.linear(spec.down)
        self._post_norm = weights.norm(spec.post_norm)

    def __call__(self, x: Tensor, inputs: Tensor, operators: Operators) -> Update:
        inner = operators.activate(operators.multiply(x, self._gate), inputs, self._activation)
        return Update(operators.multiply(inner, self._down), self._post_norm)


class LayerInputs:
    def __init__(self, spec: LayerInputsSpec, weights: Weights) -> None:
        self._spec = spec
        self._embedding = weights.embedding(spec.embedding)
        self._projection = weights.linear(spec.projection)
        self._norm = weights.norm(spec.norm)

    def __call__(self, tokens: Tensor, x: Tensor, operators: Operators) -> Tensor:
        """[row, layer, size]"""
        spec = self._spec
        projected = operators.multiply(x, self._projection).float() * spec.projection_scale
        projected = projected.unflatten(1, (-1, spec.norm.size))
        [normed] = operators.norms(projected, [self._norm], exact=True)
        embedded = self._embedding.embed(tokens, spec.embedding_scale)
        return (normed + embedded.view(normed.shape)) * spec.scale
