"""A model as plain data: a family writes it, every backend runs it, and the planner sizes it.

Each weight carries the name that its family gave it. To a backend a name is only a key.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal

from kvfork.models.rotary import RotarySpec

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, or the part of one that some outputs use.

    A matrix is [output, input], or [expert, output, input], and has the model's dtype unless it
    has a `format`. Anything else is small, and is kept in float32.
    """

    name: str
    stored: Shape  # Of the whole tensor.
    matrix: bool = False
    transposed: bool = False  # The tensor has a matrix's inputs before its outputs.
    # Of a matrix's outputs, or else of the last axis. Several ranges are joined in their order.
    part: range | tuple[range, ...] | None = None
    format: str | None = None  # "float32", or a name for `format_of` in formats.py.
    # If its inputs are stored in another order: which one each column is, [input] or by expert.
    order: "Weight | None" = None

    @property
    def runs(self) -> tuple[range, ...]:
        """The ranges of its `part`. There are none if it is the whole tensor."""
        return (self.part,) if isinstance(self.part, range) else self.part or ()

    @property
    def shape(self) -> Shape:
        shape = list(self.stored)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        if self.part is not None:
            shape[-2 if self.matrix else -1] = sum(map(len, self.runs))
        return tuple(shape)


@dataclass(frozen=True)
class LinearSpec:
    weight: Weight
    bias: Weight | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1]


@dataclass(frozen=True)
class NormSpec:
    """x / sqrt(mean(x²) + epsilon) * (weight + offset) * scale. With no weight, that sum is 1."""

    weight: Weight | None
    size: int
    epsilon: float
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Activation:
    """Joins a gate g with a value u.

    silu: silu(g) * u
    gelu: gelu(g) * u, in the form with tanh
    clamped: g * sigmoid(alpha * g) * (u + 1), once g is at most `limit` and u within ±`limit`
    """

    kind: Literal["silu", "gelu", "clamped"]
    alpha: float = 1.0
    limit: float = math.inf


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    query: LinearSpec
    key: LinearSpec | None  # None if it reads the cache of another layer.
    value: LinearSpec | None  # None also if the keys, before their norm, serve as values.
    output: LinearSpec
    scale: float  # Of the scores.
    rotary: RotarySpec | None
    window: int | None = None  # Keys that a query sees, its own included.
    softcap: float | None = None  # Scores become softcap * tanh(score / softcap).
    sinks: Weight | None = None  # For each head, a score that joins the softmax and has no value.
    # Of each head, before it is rotated.
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    reads: int | None = None  # The earlier layer whose cache it reads. It then writes none.
    # `query` gives each head's query and then a gate, whose sigmoid multiplies the head's result.
    gated: bool = False
    # (beta, period): queries are multiplied by 1 + beta * ln(1 + position // period).
    query_growth: tuple[float, int] | None = None
    # Of all of a projection's heads as one vector, before any norm of each. They need a `value`.
    joint_query_norm: NormSpec | None = None
    joint_key_norm: NormSpec | None = None
    head_gate: LinearSpec | None = None  # For each head, a value whose sigmoid scales its result.


@dataclass(frozen=True)
class ConvolutionSpec:
    """Causal, and of each channel on its own. Its state is its last `taps - 1` inputs."""

    weight: Weight  # [channel, 1, tap]. The last tap meets the current token.
    bias: Weight | None = None

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[2]

    @property
    def state_values(self) -> int:
        return self.channels * (self.taps - 1)


@dataclass(frozen=True)
class ShortConvSpec:
    """b, c, u = thirds of projection(x), then output(c * convolution(b * u))."""

    projection: LinearSpec
    convolution: ConvolutionSpec
    output: LinearSpec

    @property
    def state_values(self) -> int:
        return self.convolution.state_values


@dataclass(frozen=True)
class DeltaRuleSpec:
    """The gated delta rule. Value head h uses key head h // (value_heads // key_heads).

    q, k, v = silu(convolution(query_key_value(x))), cut in that order. Each head of q and k is
    divided by sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too. Then, for each value
    head, with a state S of [key_size, value_size]:

        S *= exp(-exp(log_rate) * softplus(decay(x) + decay_bias))
        S += outer(k, (v - k @ S) * sigmoid(beta(x)))
        result = norm(q @ S) * silu(gate(x))
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    query_key_value: LinearSpec
    gate: LinearSpec
    beta: LinearSpec
    decay: LinearSpec
    convolution: ConvolutionSpec
    log_rate: Weight
    decay_bias: Weight
    norm: NormSpec
    output: LinearSpec
    tiled: bool = False  # Value head h uses key head h % key_heads instead.

    @property
    def state_values(self) -> int:
        return self.value_heads * self.key_size * self.value_size + self.convolution.state_values


MixerSpec = AttentionSpec | ShortConvSpec | DeltaRuleSpec


@dataclass(frozen=True)
class MlpSpec:
    """With h = norm(x): post_norm(down(activation(gate(h), up(h)))) * sigmoid(output_gate(h))."""

    norm: NormSpec | None
    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation
    post_norm: NormSpec | None = None
    output_gate: LinearSpec | None = None  # It has one output.


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are ranked by sigmoid(logit) + bias, and weighted by sigmoid(logit) * scale.

    To renormalise is to divide each weight by the sum of the chosen sigmoids, plus `epsilon`.
    """

    bias: Weight | None
    scale: float
    epsilon: float
    # (count, kept): experts form `count` equal groups, in order. Only those of the `kept` best can
    # be chosen, and a group is as good as the sum of its two highest sigmoid(logit) + bias.
    groups: tuple[int, int] | None = None


@dataclass(frozen=True)
class ExpertsSpec:
    """post_norm of the weighted sum of a token's `chosen` likeliest experts, each an MLP.

    They are weighted by the softmax of router(router_norm(x)), and by `scales`.
    """

    count: int
    chosen: int
    router_norm: NormSpec
    router: LinearSpec
    renormalise: bool  # The softmax is over the chosen ones, and not over all.
    norm: NormSpec
    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation
    scales: Weight | None = None  # One for each expert.
    post_norm: NormSpec | None = None
    sigmoid: SigmoidRouting | None = None  # It takes the place of the softmax.


@dataclass(frozen=True)
class LayerInputSpec:
    """post_norm(down(activation(gate(x), the token's input for this layer)))"""

    gate: LinearSpec
    down: LinearSpec
    activation: Activation
    post_norm: NormSpec


@dataclass(frozen=True)
class LayerSpec:
    """Whatever is None is left out.

    x += mixer_post_norm(mixer(mixer_norm(x)))
    x += feed_forward_post_norm(mlp(x) + experts(x))
    x += layer_input(x)
    x *= scale
    """

    mixer_norm: NormSpec | None
    mixer: MixerSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
    mixer_post_norm: NormSpec | None = None
    feed_forward_post_norm: NormSpec | None = None
    layer_input: LayerInputSpec | None = None
    scale: Weight | None = None  # One value.


@dataclass(frozen=True)
class LayerInputsSpec:
    """A token's inputs for all layers, end to end. x is its scaled embedding.

    Each layer's is (norm(projection(x) * projection_scale) + embedding * embedding_scale) * scale.
    """

    embedding: LinearSpec
    embedding_scale: float
    projection: LinearSpec
    projection_scale: float
    norm: NormSpec
    scale: float


@dataclass(frozen=True)
class ModelSpec:
    embedding: LinearSpec  # A row for each token, as in the head.
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    head: LinearSpec | None  # None if it has a `classifier` instead.
    tied: bool  # The head's weight is the embedding's, so it is not stored.
    context: int
    embedding_scale: float = 1.0
    softcap: float | None = None  # Of the logits.
    layer_inputs: LayerInputsSpec | None = None
    unused: tuple[str, ...] = ()  # Patterns found in the names of other tensors that may be there.
    logit_scale: float = 1.0  # It comes before their cap.
    # No backend runs it: see classifier.py. Nor is it in the repr, by which saved caches are known.
    classifier: tuple[LinearSpec, ...] = field(default=(), repr=False)

    @property
    def vocab(self) -> int:
        return self.embedding.outputs

    @property
    def hidden(self) -> int:
        return self.embedding.inputs

    @property
    def routing(self) -> tuple[list[int], int]:
        """The layers that have experts, and how many a token chooses in each."""
        chosen = {at: one.experts.chosen for at, one in enumerate(self.layers) if one.experts}
        return list(chosen), max(chosen.values(), default=0)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @cached_property
    def weights(self) -> dict[str, tuple[Weight, ...]]:
        """What each stored tensor holds, by its name."""
        found, ties = dict[str, dict[Weight, None]](), self.ties()
        for weight in weights_in(self):
            if weight.name not in ties:
                found.setdefault(weight.name, {})[weight] = None
        return {name: tuple(parts) for name, parts in found.items()}

    def shapes(self) -> dict[str, Shape]:
        return {name: parts[0].stored for name, parts in self.weights.items()}

    def ties(self) -> dict[str, str]:
        """Other names of tensors in `shapes`."""
        if not (self.head and self.tied):
            return {}
        return {self.head.weight.name: self.embedding.weight.name}


def same_shape(one: Shape, other: Shape) -> bool:
    """But for axes of 1, which files keep or leave out as they like."""
    return [size for size in one if size != 1] == [size for size in other if size != 1]


def weights_in(part: object) -> Iterator[Weight]:
    """Of any part of a spec."""
    if isinstance(part, Weight):
        yield from (part, part.order) if part.order else (part,)
    elif is_dataclass(part):
        for one in fields(part):
            yield from weights_in(getattr(part, one.name))
    elif isinstance(part, tuple):
        for one in part:
            yield from weights_in(one)


def map_weights(spec: ModelSpec, change: Callable[[Weight], Weight]) -> ModelSpec:
    """The same model, with each weight replaced."""

    def visit(part: Any) -> Any:
        if isinstance(part, Weight):
            return change(part)
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if not is_dataclass(part) or isinstance(part, type):
            return part
        return replace(part, **{one.name: visit(getattr(part, one.name)) for one in fields(part)})

    changed: ModelSpec = visit(spec)
    return changed
