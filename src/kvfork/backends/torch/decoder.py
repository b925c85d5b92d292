"""Runs a spec in PyTorch operators."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Model
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.rotary import frequencies
from kvfork.backends.torch.feed_forward import Experts, LayerInput, LayerInputs, Mlp
from kvfork.backends.torch.mixers import Pass, mixer_of
from kvfork.backends.torch.operators import Angles, Operators
from kvfork.backends.torch.segments import Segments
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.torch.weights import Weights
from kvfork.models.pieces import Piece
from kvfork.models.rotary import RotarySpec
from kvfork.models.spec import AttentionSpec, LayerSpec, ModelSpec


class Layer:
    """Each half returns what is still to be added to `x`, so that the next norm can add it."""

    def __init__(self, spec: LayerSpec, index: int, weights: Weights) -> None:
        self._index = index
        self._mixer_norm = weights.norm(spec.mixer_norm)
        self._mixer = mixer_of(spec.mixer, index, weights)
        self._parts: list[Mlp | Experts] = [Mlp(spec.mlp, weights)] if spec.mlp else []
        self._parts += [Experts(spec.experts, weights)] if spec.experts else []
        self._norms = list(dict.fromkeys(norm for part in self._parts for norm in part.norms))
        self._mixer_post_norm, self._feed_forward_post_norm = (
            weights.norm(norm) if norm else None
            for norm in (spec.mixer_post_norm, spec.feed_forward_post_norm)
        )
        self._input = LayerInput(spec.layer_input, weights) if spec.layer_input else None
        self._scale = weights.vector(spec.scale) if spec.scale else None

    def mix(self, x: Tensor, added: Tensor | None, step: Pass) -> Tensor:
        operators = step.backend.operators
        out = self._mixer(operators.norm(x, self._mixer_norm, added), step)
        return operators.post_norm(out, self._mixer_post_norm)

    def feed_forward(
        self, x: Tensor, added: Tensor, inputs: Tensor | None, operators: Operators
    ) -> Tensor | None:
        if self._parts:
            first, *others = self._norms
            normed = {first: operators.norm(x, first, added)}
            normed |= {norm: operators.norm(x, norm) for norm in others}
            added, *more = (part(normed, operators) for part in self._parts)
            added = operators.post_norm(sum(more, added), self._feed_forward_post_norm)
        if self._input:
            assert inputs is not None
            added = self._input(x.add_(added), inputs[:, self._index], operators)
        if self._scale is None:
            return added
        x.add_(added).mul_(self._scale)
        return None


class TorchDecoder:
    """The residual stream is float32, whatever the weights are."""

    def __init__(self, spec: ModelSpec, backend: TensorCache, donor: Model | None = None) -> None:
        """It shares the weights of a `donor` on the same device."""
        self.vocab = spec.vocab
        self._spec = spec
        self._backend = backend
        own = Weights(spec, backend.shape.dtype, backend.device)
        self._weights: Weights = donor._weights if isinstance(donor, TorchDecoder) else own
        weights = self._weights
        self._embedding = weights.linear(spec.embedding)
        self._head = self._embedding if spec.tied else weights.linear(spec.head)
        self._inputs = LayerInputs(spec.layer_inputs, weights) if spec.layer_inputs else None
        self._layers = [Layer(layer, index, weights) for index, layer in enumerate(spec.layers)]
        self._norm = weights.norm(spec.norm)
        # Each with the layer whose cache it reads.
        self._attentions = [
            (index if layer.mixer.reads is None else layer.mixer.reads, layer.mixer)
            for index, layer in enumerate(spec.layers)
            if isinstance(layer.mixer, AttentionSpec)
        ]
        self._recurrent = len(self._attentions) < len(spec.layers)
        rotaries = {one.rotary for _, one in self._attentions if one.rotary}
        self._frequencies = {one: frequencies(one).to(backend.device) for one in rotaries}
        self._final = torch.empty(0)

    def load(self, pieces: Iterable[Piece]) -> None:
        self._weights.load(pieces)

    def forward(self, batch: Batch, tokens: Tensor | None = None) -> None:
        backend = self._backend
        backend.prepare(batch)
        parts = batch.tokens, batch.positions(), batch.output_rows()
        joined = upload(np.concatenate(parts), backend.device)
        given, positions, outputs = joined.split([len(part) for part in parts])
        segments = backend.operators.stack(batch, backend.device) if self._recurrent else []
        self._final = self._decode(
            given if tokens is None else tokens, positions, segments, outputs
        )

    def logits(self, first: int, count: int) -> Tensor:
        return self.head(self._final[first : first + count])

    def head(self, states: Tensor) -> Tensor:
        logits, cap = self._head(states), self._spec.softcap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def hidden(self, first: int, count: int) -> Tensor:
        return self._final[first : first + count]

    def _decode(
        self, tokens: Tensor, positions: Tensor, segments: list[Segments], outputs: Tensor
    ) -> Tensor:
        """The final states of the rows `outputs`."""
        operators = self._backend.operators
        angles = {rotary: self._angles(rotary, positions) for rotary in self._frequencies}
        step = Pass(self._backend, positions, angles, segments)
        x, added = self._embedding.embed(tokens, self._spec.embedding_scale), None
        inputs = self._inputs(tokens, x, operators) if self._inputs else None
        for layer in self._layers:
            mixed = layer.mix(x, added, step)
            if layer is self._layers[-1]:
                x, mixed = x.index_select(0, outputs), mixed.index_select(0, outputs)
                inputs = None if inputs is None else inputs.index_select(0, outputs)
                if not len(outputs):
                    return x
            added = layer.feed_forward(x, mixed, inputs, operators)
        return operators.post_norm(x if added is None else x.add_(added), self._norm)

    def _angles(self, rotary: RotarySpec, positions: Tensor) -> Angles:
        angles = positions[:, None, None].float() * self._frequencies[rotary]
        return angles.cos() * rotary.scale, angles.sin() * rotary.scale
