"""Runs a spec in PyTorch operators."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvfork.backends.base import Model
from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.rotary import frequencies
from kvfork.backends.torch.feed_forward import Experts, LayerInput, LayerInputs, Mlp
from kvfork.backends.torch.lora import AdaptedRows
from kvfork.backends.torch.mixers import Pass, mixer_of
from kvfork.backends.torch.operators import Operators
from kvfork.backends.torch.parts import Angles, Update
from kvfork.backends.torch.segments import Segments
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.torch.weights import Norm, Weights
from kvfork.models.lora import Placed
from kvfork.models.pieces import Piece
from kvfork.models.rotary import RotarySpec
from kvfork.models.spec import AttentionSpec, LayerSpec, ModelSpec


class Layer:
    """Each half returns what is still to be added to `x`, so that the next norm can add it."""

    def __init__(self, spec: LayerSpec, index: int, weights: Weights) -> None:
        self._index = index
        self._mixer_norm = weights.optional_norm(spec.mixer_norm)
        self._mixer = mixer_of(spec.mixer, index, weights)
        self._mlp = Mlp(spec.mlp, weights) if spec.mlp else None
        self._experts = Experts(spec.experts, weights) if spec.experts else None
        parts = [part for part in (self._mlp, self._experts) if part]
        self._norms = list(dict.fromkeys(norm for part in parts for norm in part.norms))
        self._mixer_post_norm = weights.optional_norm(spec.mixer_post_norm)
        self._post_norm = weights.optional_norm(spec.feed_forward_post_norm)
        self._input = LayerInput(spec.layer_input, weights) if spec.layer_input else None
        self._scale = weights.vector(spec.scale) if spec.scale else None

    def mix(self, x: Tensor, update: Update | None, step: Pass) -> Update:
        [normed] = _normed(x, [self._mixer_norm], update, step.backend.operators).values()
        return Update(self._mixer(normed, step), self._mixer_post_norm)

    def feed_forward(
        self,
        x: Tensor,
        update: Update,
        positions: Tensor,
        inputs: Tensor | None,
        operators: Operators,
    ) -> Update:
        if self._norms:
            normed = _normed(x, self._norms, update, operators)
            own = self._mlp(normed, operators) if self._mlp else None
            own = self._experts(normed, own, positions, operators) if self._experts else own
            assert own
            update = own
        if self._post_norm:
            if update.norm or update.gate is not None:  # An update has room for one norm.
                operators.norms(values := torch.zeros_like(x), [], update)
                update = Update(values)
            update = update._replace(norm=self._post_norm)
        if self._input:
            assert inputs is not None
            operators.norms(x, [], update)
            update = self._input(x, inputs[:, self._index], operators)
        return update._replace(scale=self._scale)


def _normed(
    x: Tensor, norms: Sequence[Norm | None], update: Update | None, operators: Operators
) -> dict[Norm | None, Tensor]:
    """`x` under each norm, once it is updated. Under None it is itself."""
    some = [norm for norm in norms if norm]
    found = iter(operators.norms(x, some, update) if some or update else ())
    return {norm: next(found) if norm else x for norm in norms}


class TorchDecoder:
    """The residual stream is float32, whatever the weights are."""

    def __init__(self, spec: ModelSpec, backend: TensorCache, donor: Model | None = None) -> None:
        """It shares the weights of a `donor` on the same device."""
        self.vocab = spec.vocab
        self._spec = spec
        self._backend = backend
        own = Weights(spec, backend.shape.dtype, backend.device)
        self.weights: Weights = donor.weights if isinstance(donor, TorchDecoder) else own
        weights = self.weights
        self._embedding = weights.embedding(spec.embedding)
        # With no head, only the trial of a backend asks for logits, and any matrix serves that.
        self._head = replace(self._embedding, logits=True)
        if spec.head:
            self._head = weights.linear(spec.embedding if spec.tied else spec.head, logits=True)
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
        self._routes: list[Tensor] | None = None

    def load(self, pieces: Iterable[Piece]) -> None:
        self.weights.load(pieces)

    def release(self) -> None:
        self.weights.release()

    def set_adapter(self, slot: int, adapter: Placed) -> None:
        self.weights.adapters.set(slot, adapter)

    def forward(self, batch: Batch, tokens: Tensor | None = None) -> None:
        backend = self._backend
        backend.prepare(batch)
        parts = batch.tokens, batch.positions(), batch.output_rows()
        joined = upload(np.concatenate(parts), backend.device)
        given, positions, outputs = joined.split([len(part) for part in parts])
        segments = backend.operators.stack(batch, backend.device) if self._recurrent else []
        tokens, adapted = given if tokens is None else tokens, AdaptedRows.of(batch, backend.device)
        self._routes = [] if batch.routed else None
        self._final = self._decode(tokens, positions, segments, outputs, adapted, self._routes)

    def routes(self) -> Tensor:
        assert self._routes
        layers, _ = self._spec.routing
        found = {at: one.int() for at, one in zip(layers, self._routes, strict=True)}
        none = torch.zeros_like(found[layers[0]])
        return torch.stack([found.get(at, none) for at in range(len(self._layers))], 1)

    def logits(self, first: int, count: int) -> Tensor:
        return self.head(self._final[first : first + count])

    def head(self, states: Tensor) -> Tensor:
        if self._spec.logit_scale != 1:  # A row has far fewer states than logits.
            states = states * self._spec.logit_scale
        logits, cap = self._backend.operators.multiply(states, self._head), self._spec.softcap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def hidden(self, first: int, count: int) -> Tensor:
        return self._final[first : first + count]

    def _decode(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: list[Segments],
        outputs: Tensor,
        adapted: AdaptedRows | None,
        routes: list[Tensor] | None = None,
    ) -> Tensor:
        """The final states of the rows `outputs`. With `routes`, no row skips any experts."""
        operators = self._backend.operators
        operators.adapted, operators.routes = adapted, routes
        angles = {rotary: self._angles(rotary, positions) for rotary in self._frequencies}
        step = Pass(self._backend, positions, angles, segments)
        x, update = self._embedding.embed(tokens, self._spec.embedding_scale), None
        inputs = self._inputs(tokens, x, operators) if self._inputs else None
        for layer in self._layers:
            update = layer.mix(x, update, step)
            if layer is self._layers[-1] and routes is None:
                x, positions = x.index_select(0, outputs), positions.index_select(0, outputs)
                update = update._replace(values=update.values.index_select(0, outputs))
                inputs = None if inputs is None else inputs.index_select(0, outputs)
                operators.adapted = adapted and adapted.of_outputs(outputs)
                if not len(outputs):
                    return x
            update = layer.feed_forward(x, update, positions, inputs, operators)
        [final] = operators.norms(x, [self._norm], update, exact=True)
        return final if routes is None else final.index_select(0, outputs)

    def _angles(self, rotary: RotarySpec, positions: Tensor) -> Angles:
        angles = positions[:, None, None].float() * self._frequencies[rotary]
        cos, sin, scale = angles.cos(), angles.sin(), rotary.scale
        return (cos, sin) if scale == 1 else (cos * scale, sin * scale)
