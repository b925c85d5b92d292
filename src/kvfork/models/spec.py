"""A model as plain data: a family writes it, and every backend runs it.

Each weight carries the name that its family gave it. To a backend a name is only a key.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
Shape = tuple[int, ...]


@dataclass(frozen=True)
class LinearSpec:
    weight: str
    outputs: int
    inputs: int
    bias: str | None = None

    def shapes(self) -> dict[str, Shape]:
        bias = {self.bias: (self.outputs,)} if self.bias else {}
        return {self.weight: (self.outputs, self.inputs), **bias}


@dataclass(frozen=True)
class NormSpec:
    """RMS norm."""

    weight: str
    size: int
    epsilon: float

    def shapes(self) -> dict[str, Shape]:
        return {self.weight: (self.size,)}


@dataclass(frozen=True)
class RotarySpec:
    """Dimension i of a head turns with i + size / 2, by the position times frequency i."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # Of the cosines and sines.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    output: LinearSpec
    rotary: RotarySpec
    window: int | None = None  # Keys that a query sees, its own included.
    # Of each head, before it is rotated. Both or neither, and with one epsilon.
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None


@dataclass(frozen=True)
class MlpSpec:
    """down(silu(gate(x)) * up(x))"""

    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class LayerSpec:
    """x += attention(attention_norm(x)), then x += mlp(mlp_norm(x))."""

    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec

    def parts(self) -> Iterator[LinearSpec | NormSpec]:
        attention, mlp = self.attention, self.mlp
        yield from (self.attention_norm, self.mlp_norm)
        yield from (attention.query, attention.key, attention.value, attention.output)
        yield from (mlp.gate, mlp.up, mlp.down)
        yield from filter(None, (attention.query_norm, attention.key_norm))


@dataclass(frozen=True)
class ModelSpec:
    embedding: LinearSpec  # A row for each token, as in the head.
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    head: LinearSpec
    tied: bool  # The head's weight is the embedding's, so it is not stored.
    context: int
    unused: tuple[str, ...] = ()  # How the names end of tensors that a checkpoint may also have.

    @property
    def vocab(self) -> int:
        return self.embedding.outputs

    @property
    def hidden(self) -> int:
        return self.embedding.inputs

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def parts(self) -> Iterator[LinearSpec | NormSpec]:
        """Everything that stores weights."""
        yield self.embedding
        if not self.tied:
            yield self.head
        for layer in self.layers:
            yield from layer.parts()
        yield self.norm

    def shapes(self) -> dict[str, Shape]:
        return {name: shape for part in self.parts() for name, shape in part.shapes().items()}

    def ties(self) -> dict[str, str]:
        """Other names of tensors in `shapes`."""
        return {self.head.weight: self.embedding.weight} if self.tied else {}


def uniform(what: str, values: Iterable[T]) -> T:
    """The value that all layers have, for a backend that cannot let it vary."""
    first, *others = set(values)
    if others:
        raise ValueError(f"layers that differ in {what} are not supported")
    return first
