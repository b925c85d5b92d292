"""Chooses the source that reads a model."""

import os

from kvfork.weights.base import WeightSource
from kvfork.weights.safetensors import Checkpoint


def open_source(model: object) -> WeightSource:
    if isinstance(model, str | os.PathLike):
        return Checkpoint(os.fspath(model))
    # It imports transformers' modelling code, and a tuned checkpoint starts faster without.
    from kvfork.weights.live import LiveModel

    return LiveModel(model)
