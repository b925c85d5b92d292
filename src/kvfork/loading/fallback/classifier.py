"""Finds the head of a transformers classifier, which then runs as a native family's does."""

from collections import deque
from dataclasses import replace

import torch

from kvfork.backends.classifier import Classifier
from kvfork.loading.fallback.network import Network
from kvfork.loading.weights.live import LiveModel
from kvfork.models.classifier import ClassifierSpec, head_layer
from kvfork.models.pieces import Piece


def classifier_in(live: LiveModel, network: Network, spec: ClassifierSpec) -> Classifier:
    """It is loaded, and gives what the model's own forward pass does."""
    refusal = f"the head of {live.model_class.__name__} is not one linear layer on its last token"
    body = f"{network.module.base_model_prefix}."
    shapes = {name: shape for name, shape in live.shapes().items() if not name.startswith(body)}
    name, *others = {name.rpartition(".")[0] for name in shapes} or {""}
    states, labels = network.trial_logits[0], len(spec.labels)
    if others or shapes.get(f"{name}.weight") != (labels, states.shape[1]):
        raise ValueError(refusal)
    layer = head_layer(name, labels, states.shape[1], f"{name}.bias" in shapes)
    classifier = Classifier(replace(spec, layers=(layer,)), network.device)
    deque(classifier.taking(Piece(name, live[name]) for name in shapes), 0)

    tokens = network.trial_tokens[0].tolist()
    found = classifier.logits(states[spec.read_length(len(tokens), reversed(tokens)) - 1]).cpu()
    assert network.trial_labels is not None
    expected = network.trial_labels.reshape(-1, labels)[-1].cpu()
    tolerance = 0.2 if network.dtype.itemsize == 2 else 1e-2
    if not torch.allclose(found, expected, tolerance, tolerance):
        raise ValueError(refusal)
    return classifier
